"""A bias that may be absent."""

from onnx_ir import Value

from qpasses.rewrite import Builder


def plus(b: Builder, x: Value, bias: Value | None) -> Value:
    return x if bias is None else b.Add(x, b.cast(bias, x.dtype) if x.dtype else bias)
