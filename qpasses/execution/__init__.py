"""A stored graph from which any part can be cut out and run. It shares no code with the IR."""
