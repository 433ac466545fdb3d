"""Rewrites that put onnxruntime on its integer kernels."""
