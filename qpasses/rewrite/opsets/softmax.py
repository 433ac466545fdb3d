"""The two meanings of `axis` in Softmax, LogSoftmax and Hardmax, each written at any opset."""

import onnx_ir as ir

from qpasses.graph.sizes import rank
from qpasses.rewrite.builder import Builder

FIRST_OPSET_ALONG_ONE_AXIS = 13


def softmax_from(b: Builder, op_type: str, x: ir.Value, axis: int) -> ir.Value:
    """Over all the axes from this one on, as up to opset 12."""
    if b.opset < FIRST_OPSET_ALONG_ONE_AXIS or _is_last(axis, x):
        return b.op(op_type, x, axis=axis)
    return b.Reshape(b.op(op_type, b.Flatten(x, axis=axis), axis=1), b.Shape(x))


def softmax_along(b: Builder, op_type: str, x: ir.Value, axis: int) -> ir.Value:
    """Over this axis alone, as from opset 13."""
    if not _is_last(axis, x):
        b.require_opset(FIRST_OPSET_ALONG_ONE_AXIS, f"{op_type} along an inner axis")
    return b.op(op_type, x, axis=axis)


def _is_last(axis: int, x: ir.Value) -> bool:
    return axis == -1 or axis + 1 == rank(x)
