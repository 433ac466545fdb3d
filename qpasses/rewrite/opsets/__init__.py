"""Moving a model to a later opset without changing its values."""
