"""Shape DQ, layer, Q so that onnxruntime fuses it if, and only if, that is right and quick."""
