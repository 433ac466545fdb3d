"""Softmax as one node on the scores as they are, which is how attention is recognized."""

from math import inf

from onnx_ir import DataType, Node, Value

from qpasses.graph.layout import Reshaped
from qpasses.graph.operators import attribute, integers, operand, producer
from qpasses.graph.sizes import dims, rank, same_dims
from qpasses.rewrite import EXACT, ROUNDING, Builder, Pattern, require, rule
from qpasses_rules.common.numbers import number


def _flattened(op: Pattern, x: Pattern, shape: Pattern) -> Pattern:
    flat = op.Flatten(x, _outputs=["flatten"])
    return op.Reshape(op.Softmax(flat, _outputs=["softmax"]), shape)


@rule(_flattened, numerics=EXACT)
def softmax_in_place(b: Builder, x: Value, shape: Value, flatten: Node, softmax: Node) -> Value:
    """Drop the Flatten and the Reshape that ONNX's version converter puts around a Softmax."""
    b.ignore("allowzero")
    is_last = attribute(flatten, "axis") in (-1, (rank(x) or 0) - 1)
    require(is_last and attribute(softmax, "axis") in (-1, 1), "it is not over the last axis")
    source = producer(shape, "Shape")
    is_back = source and operand(source) is x and not source.attributes
    require(is_back or same_dims(x, b.root.outputs[0]), "the result has another shape")
    return b.Softmax(x, axis=-1)


def _spelled_out(op: Pattern, x: Pattern, peak: Pattern, total: Pattern) -> Pattern:
    return op.Exp(x - peak, _outputs=["powers"]) / total


@rule(_spelled_out, numerics=ROUNDING)
def fuse_softmax(b: Builder, x: Value, peak: Value, powers: Value, total: Value) -> Value:
    """Turn a softmax over the last axis that is written out, as JAX has it, into the operator."""
    require(x.dtype == DataType.FLOAT, "the type is not float32")
    is_softmax = _reduces(peak, "ReduceMax", x) and _reduces(total, "ReduceSum", powers)
    require(is_softmax, "the maximum and the sum are not over the last axis")
    return b.Softmax(x, axis=-1)


def _reduces(result: Value, reduction: str, x: Value) -> bool:
    """Tell whether a value is that reduction of the last axis, which it keeps or gets back."""
    shape, value = dims(x), result
    while True:
        if reshaped := Reshaped.of(value):
            value = reshaped.source
        elif (floor := producer(value, "Max")) and len(others := _above_floor(floor)) == 1:
            value = others[0]
        else:
            break
    node = producer(value, reduction)
    if not node or not shape or operand(node) is not x:
        return False
    return dims(result) == (*shape[:-1], 1) and integers(node, "axes") in ([-1], [len(shape) - 1])


def _above_floor(maximum: Node) -> list[Value]:
    return [value for value in maximum.inputs if value and number(value) != -inf]
