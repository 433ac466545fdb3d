"""Keep a tensor in 8 bits: move, clamp and look up its codes instead of its real values."""
