"""Call onnxruntime's integer kernels outright, with the layouts and types they run best."""
