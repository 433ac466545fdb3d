"""Quantizers around which onnxruntime's optimizer changes what a model computes, or fails.

A rewrite that is exact in itself can bring two nodes together and so set one of these off.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np
from onnx_ir import Graph, Node, Value

from qpasses.base.arrays import Array
from qpasses.graph.constants import Const
from qpasses.graph.operators import input_at, operand, operator, producer
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, Dequantized, Quantized, QuantParams
from qpasses.graph.sizes import dims
from qpasses.graph.structure import sole_user, use_count, walk
from qpasses_rules.targets.onnxruntime.analysis.node_units import (
    CLAMPS,
    before_movement,
    bias_after,
    bias_of,
    dequantizer,
    eventual_quantizer,
    fits_accumulator,
    fuses,
    has_kernel_bias,
    is_fixed_pair,
    is_weight_only,
    quantizer,
)

_FIRST_OPSET_WITH_ROUND = 11
_COARSE_STEP = 1 / 8
"""Sums in steps above this share of the result's step cannot hold a bias finely enough."""
_POOL_RATIOS = 2.0**-32, 256.0


class Hazard(NamedTuple):
    quantizer: Node
    """Without this QuantizeLinear or DequantizeLinear the optimizer would leave the place alone."""
    identity: Hashable | None
    """Tells the place again after a rewrite. None if the model would not run at all."""


def hazards(graph: Graph) -> list[Hazard]:
    return [hazard for node in walk(graph) for hazard in _at(node)]


def _at(node: Node) -> Iterator[Hazard]:
    for find in _FINDERS.get(operator(node), ()):
        if hazard := find(node):
            yield hazard


def _identity(kind: str, *quantized: Dequantized | Quantized) -> Hashable:
    """A first scale outlasts the names of nodes and the types of codes."""
    scales = (side.params.constant_scale for side in quantized)
    return kind, *(scale is None or np.abs(scale.flat[:1]).tobytes() for scale in scales)


def _merged_pairs(quantize: Node) -> Hazard | None:
    """Two pairs in a row become one, over the range that they share."""
    x, second = Dequantized.of(operand(quantize)), Quantized.of(quantize.outputs[0])
    if not (x and second and Quantized.of(x.codes)) or x.codes.dtype != second.value.dtype:
        return None
    is_chain = use_count(x.codes) == use_count(x.value) == 1 and not second.value.is_graph_output()
    is_read_back = all(operator(user) in DEQUANTIZE for user in second.value.consumers())
    merges = is_chain and is_read_back and is_fixed_pair(x.params) and is_fixed_pair(second.params)
    return Hazard(x.node, _identity("pairs", x, second)) if merges else None


def _dropped_clamp(quantize: Node) -> Hazard | None:
    """A clamp is judged idle, and dropped, as if the scale after it were positive."""
    codes, scale = Quantized.of(quantize.outputs[0]), QuantParams.of(quantize).constant_scale
    if codes is None or not producer(before_movement(codes.source), *CLAMPS):
        return None
    is_negative = scale is not None and codes.params.per_tensor and scale.item() < 0
    return Hazard(quantize, _identity("clamp", codes)) if is_negative else None


def _quantized_input(matmul: Node) -> Hazard | None:
    """A float tensor times a dequantized weight is a MatMulNBits, which quantizes the tensor."""
    w = dequantizer(weight := operand(matmul, 1))
    if w is None or not is_weight_only(matmul) or not _is_folded(w.codes):
        return None
    while identity := producer(weight, "Identity"):
        weight = operand(identity)
    is_reached = w.value is weight or w.params.per_tensor
    return Hazard(w.node, _identity("input", w)) if is_reached else None


def _quantized_constants(layer: Node) -> Hazard | None:
    """Between two quantizers a float weight becomes int8, and a float bias int32."""
    result, bias = layer.outputs[0], input_at(layer, 2)
    if layer.op_type == "MatMul":
        if (add := bias_after(layer)) is None:
            return None
        result, bias = add.outputs[0], operand(add, int(operand(add) is result))
    x, w = dequantizer(operand(layer)), dequantizer(operand(layer, 1))
    if layer.op_type == "Conv" and not w:
        result = _after_folding(result)
    if not (x and x.params.per_tensor and (y := eventual_quantizer(result))):
        return None
    if not (w or _is_folded(operand(layer, 1))):
        return None
    if bias is None or dequantizer(bias) or not _is_folded(bias):
        bias = None
    elif (layer.version or 0) < _FIRST_OPSET_WITH_ROUND:
        return Hazard(x.node, None)
    is_spoilt = not w or (bias is not None and not _holds_bias(x, w, Const.of(bias), y))
    return Hazard(x.node, _identity("constants", x, y)) if is_spoilt else None


def _holds_bias(x: Dequantized, w: Dequantized, bias: Const | None, y: Quantized) -> bool:
    sx, sw, sy = (side.params.constant_scale for side in (x, w, y))
    if sx is None or sw is None or sy is None or w.params.block_size:
        return True
    step = np.abs(sx * sw)
    overflows = bias and step.size in (1, bias.size) and not fits_accumulator(bias.array, step)
    return not overflows and is_fine_enough(step, sy)


def is_fine_enough(step: Array, result_step: Array) -> bool:
    """Whether rounding a bias to these steps of the sums is slight beside the result's steps."""
    return bool(step.max() <= _COARSE_STEP * np.abs(result_step).min())


def _unchecked_bias(layer: Node) -> Hazard | None:
    """QGemm takes an int32 bias to be in steps of its sums, even if callers give the scales."""
    bias = Dequantized.of(bias_of(layer))
    if bias is None or (layer.op_type == "MatMul" and not bias_after(layer)):
        return None
    if not (x := dequantizer(operand(layer))) or not fuses(layer) or has_kernel_bias(layer):
        return None
    # An int8 layer fuses less surely, so as uint8 it counts as another.
    return Hazard(bias.node, ("bias", bias.params.scale.name, x.codes.dtype))


def _is_folded(value: Value) -> bool:
    """Whether it is stored, or computed from what is, as a weight that is unpacked at load."""
    while (source := value.producer()) and (first := input_at(source, 0)):
        value = first
        if not all(value is None or Const.of(value) for value in source.inputs[1:]):
            return False
    return value.is_initializer()


def _after_folding(result: Value) -> Value:
    """onnxruntime first folds constant factors and terms into a float Conv."""
    while (user := sole_user(result)) and operator(user) in ("Add", "BatchNormalization", "Mul"):
        if not all(map(Const.of, user.inputs[1:])):
            break
        result = user.outputs[0]
    return result


def _failing_pool(pool: Node) -> Hazard | None:
    """The kernel that averages whole images throws unless its multiplier is in range."""
    x, y = dequantizer(operand(pool)), quantizer(pool.outputs[0])
    if not (x and y and x.params.per_tensor and y.params.per_tensor):
        return None
    if (sx := x.params.constant_scale) is None or (sy := y.params.constant_scale) is None:
        return None
    area = prod(size for size in (dims(operand(pool)) or ())[2:] if isinstance(size, int))
    least, most = _POOL_RATIOS
    divisor = sy.item() * area
    return None if divisor and least <= sx.item() / divisor < most else Hazard(x.node, None)


_FINDERS: dict[str, tuple[Callable[[Node], Hazard | None], ...]] = {
    **dict.fromkeys(QUANTIZE, (_merged_pairs, _dropped_clamp)),
    **dict.fromkeys(("Conv", "ConvTranspose"), (_quantized_constants,)),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), (_failing_pool,)),
    "Gemm": (_quantized_constants, _unchecked_bias),
    "MatMul": (_quantized_constants, _unchecked_bias, _quantized_input),
}
