"""Move data while it is integers: DequantizeLinear goes later, and QuantizeLinear earlier.

There is a quarter as much to move, the quantizers end up beside the layers that they fuse with,
and those that meet cancel.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.layout import permutation
from qpasses.graph.operators import (
    attribute,
    named_input,
    operand,
    operator,
    producer,
    weight_position,
)
from qpasses.graph.quantization import QUANTIZE, code_type
from qpasses.graph.structure import use_count
from qpasses.rewrite import (
    EXACT,
    Builder,
    Const,
    Dequantized,
    QuantParams,
    any_of,
    known,
    require,
    rule,
)
from qpasses_rules.qdq.pairs import dequantize_like, keeps_order, same_params
from qpasses_rules.qdq.parameters import optional, scalar
from qpasses_rules.qdq.regions import picks_nearest
from qpasses_rules.qdq.zero_points import is_zero
from qpasses_rules.targets.onnxruntime.analysis.node_units import (
    EIGHT_BIT,
    borders_float_layer,
    feeds_float_matmul,
)

REARRANGING = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_SELECTING = ("Slice", "Split")
_REPEATING = ("Expand", "Resize", "Tile")
_FIRST_INTEGER_RESIZE = 11


@rule(any_of("Shape", "Size"), numerics=EXACT)
def shape_of_codes(b: Builder, x: Dequantized) -> Value:
    """Read a shape from the codes: onnxruntime would dequantize them once more to measure them."""
    require(x.codes.dtype in EIGHT_BIT, "the codes are not 8-bit integers")
    return b.like_root(x.codes)


@rule(any_of(*REARRANGING, *_SELECTING, *_REPEATING, "MaxPool", "Pad"), numerics=EXACT)
def move_before_dequantize(b: Builder, x: Dequantized) -> Sequence[Value]:
    """Rearrange, select, pad or pool the codes, and dequantize afterwards.

    These operators only copy elements. MaxPool picks the same ones if the scale is positive, and
    padding with 0 is padding with the zero point.
    """
    mover = b.root
    require(x.codes.dtype in EIGHT_BIT, "the codes are not 8-bit integers")
    require(
        mover.op_type not in _REPEATING or _ends_in_integers(mover.outputs[0]),
        "there would be more to dequantize",
    )
    require(not any(map(borders_float_layer, mover.outputs)), "it borders on a float layer")
    require(not _turns_int8_image(mover, x.codes), "onnxruntime fuses the Conv only across it")
    if mover.op_type == "Transpose" and not x.params.per_tensor:
        is_weight_only = feeds_float_matmul(mover.outputs[0])
        require(not is_weight_only, "onnxruntime would quantize the other operand")
        order = _permutation(mover, x.params)
        axis = order.index(x.params.axis % len(order))
        return [dequantize_like(b, x, b.like_root(x.codes), axis=axis)]
    return [dequantize_like(b, x, moved) for moved in _move_codes(b, mover, x.codes, x.params)]


@rule(any_of("Concat"), numerics=EXACT)
def concat_before_dequantize(b: Builder, x: Dequantized) -> Value:
    """Join the codes of tensors that share a scale and zero point, and dequantize once."""
    dtype = x.codes.dtype
    require(dtype in EIGHT_BIT, "the codes are not 8-bit integers")
    require(x.params.per_tensor, "the scale is not per tensor")
    require(not borders_float_layer(b.root.outputs[0]), "it borders on a float layer")
    parts = [known(Dequantized.of(value), "a part is not quantized") for value in b.root.inputs]
    alike = (same_params(part.params, x.params) and part.codes.dtype == dtype for part in parts)
    require(all(alike), "the parts are quantized differently")
    return dequantize_like(b, x, b.like_root(*(part.codes for part in parts)))


@dataclass(frozen=True)
class Moved:
    """A value with one reader, made by an operator that only copies elements."""

    node: Node

    @classmethod
    def of(cls, value: Value) -> "Moved | None":
        node = producer(value, *REARRANGING, *_REPEATING, "Concat", "MaxPool", "Pad")
        return cls(node) if node is not None and use_count(value) == 1 else None


@rule(any_of(*QUANTIZE), numerics=EXACT)
def quantize_before_move(b: Builder, x: Moved) -> Value:
    """Quantize first, and then rearrange, repeat, join, pad or pool the codes."""
    mover, params = x.node, QuantParams.of(b.root)
    require(mover.graph is b.root.graph, "the data is moved in an outer graph")
    require(code_type(b.root) in EIGHT_BIT, "the codes are not 8-bit integers")
    require(not any(map(use_count, mover.outputs[1:])), "the positions of the maxima are in use")
    moved = mover.inputs if mover.op_type == "Concat" else mover.inputs[:1]
    require(not any(map(borders_float_layer, filter(None, moved))), "it borders on a float layer")
    is_needed = _turns_int8_image(mover, b.root.outputs[0])
    require(not is_needed, "onnxruntime fuses the Conv only across it")

    def quantized(value: Value | None, **layout: int) -> Value:
        return b.like_root(value, *b.root.inputs[1:], **layout)

    if mover.op_type == "Concat":
        require(params.per_tensor, "the scale is not per tensor")
        require(not all(map(Dequantized.of, mover.inputs)), "onnxruntime has a kernel for this")
        return b.like(mover, *map(quantized, mover.inputs))
    if mover.op_type == "Transpose" and not params.per_tensor:
        axis = _permutation(mover, params)[params.axis]
        return b.like(mover, quantized(operand(mover), axis=axis))
    return _move_codes(b, mover, quantized(operand(mover)), params)[0]


def _move_codes(b: Builder, mover: Node, codes: Value, params: QuantParams) -> Sequence[Value]:
    """The operator applied to codes, where that gives the codes of its result."""
    require(params.per_tensor, "the scale is not per tensor")
    others = list(mover.inputs[1:])
    if mover.op_type in ("MaxPool", "Pad"):
        require(keeps_order(params), "the scale is not a positive constant")
    if mover.op_type == "MaxPool":
        is_dense = set(attribute(mover, "dilations", ())) <= {1}
        require(is_dense, "a window could hold nothing but padding")
        return [b.MaxPool(codes, **mover.attributes)]
    if mover.op_type == "Resize":
        require(picks_nearest(mover), "it interpolates")
        b.require_opset(_FIRST_INTEGER_RESIZE, "Resize of integers")
    if mover.op_type == "Pad" and others:
        filling = named_input(mover, "constant_value")
        require(filling is None or _is_real_zero(filling), "the padding is not a constant 0")
        others[1:2] = [optional(b, scalar, params.zero_point)]
    return b.multi(operator(mover), len(mover.outputs), codes, *others, **mover.attributes)


def _turns_int8_image(mover: Node, codes: Value) -> bool:
    """Tell whether a Transpose lies between an int8 input or output and a Conv, as from TFLite.

    onnxruntime copies the quantizer across it, and makes that pair uint8 for the integer kernel.
    """
    is_border = codes.dtype == DataType.INT8 and (codes.is_graph_input() or codes.is_graph_output())
    beside = (*mover.predecessors(), *mover.successors())
    return is_border and mover.op_type == "Transpose" and any(n.op_type == "Conv" for n in beside)


def _is_real_zero(value: Value) -> bool:
    """onnxruntime's quantizer quantizes the padding value along with everything else."""
    if (real := Dequantized.of(value)) is None:
        return is_zero(value)
    codes, zero_point = Const.of(real.codes), real.params.constant_zero_point
    return bool(codes and keeps_order(real.params) and np.all(codes.array == zero_point))


def _permutation(transpose: Node, params: QuantParams) -> list[int]:
    require(not params.block_size, "the scales are in blocks")
    return known(permutation(transpose), "a rank is unknown")


def _ends_in_integers(value: Value) -> bool:
    return not value.is_graph_output() and all(
        operator(user) in QUANTIZE or weight_position(user) for user in value.consumers()
    )
