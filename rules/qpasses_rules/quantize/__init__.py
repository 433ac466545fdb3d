"""The lossy rules, which change how a model is quantized."""
