"""Compare two models piece by piece, feeding each piece of one the values of the other."""
