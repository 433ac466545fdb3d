"""Each operator, defined once in terms of simpler ones. Targets compose these steps."""
