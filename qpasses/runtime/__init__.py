"""onnxruntime, in a child process because a model can abort it."""
