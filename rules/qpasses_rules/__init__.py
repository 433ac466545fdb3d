"""The built-in rules and targets of qpasses."""
