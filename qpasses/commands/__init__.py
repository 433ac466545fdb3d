"""Each command from start to end, and the Python functions that run them."""
