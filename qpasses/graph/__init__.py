"""Facts about a graph: constants, operators, sizes and quantization parameters. Read-only."""
