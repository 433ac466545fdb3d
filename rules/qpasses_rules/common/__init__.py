"""What the rules of several themes recognise or build. There is no rule here."""
