"""How onnxruntime will run the matmuls and convolutions of a model."""
