"""Relu and Clip around quantizers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.clamps import clamp_bounds
from qpasses.graph.operators import input_at, operand, operator, producer
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, Quantized, has_own_precision
from qpasses.graph.structure import sole_user
from qpasses.rewrite import (
    EXACT,
    Array,
    Builder,
    Const,
    Dequantized,
    Editor,
    QuantParams,
    any_of,
    graph_pass,
    known,
    require,
    rule,
)
from qpasses_rules.qdq.pairs import keeps_order, same_params
from qpasses_rules.qdq.recoding import Conversion, node_order, recode
from qpasses_rules.qdq.regions import Region, regions, ties
from qpasses_rules.targets.onnxruntime.analysis.node_units import (
    CLAMPS,
    EIGHT_BIT,
    borders_float_layer,
    code_bounds,
    is_idle,
)


@dataclass(frozen=True)
class Clamped:
    """The result of a Relu or Clip."""

    node: Node
    source: Value

    @classmethod
    def of(cls, value: Value) -> Clamped | None:
        node = producer(value, *CLAMPS)
        return None if node is None else cls(node, operand(node))


@rule(any_of(*QUANTIZE), numerics=EXACT)
def clamp_into_quantize(b: Builder, x: Clamped) -> Value:
    """Drop a Relu or Clip that the quantizer's saturation makes idle, or else clamp the codes.

    With a positive scale quantizing keeps order, so it gives the same to clamp before or, at the
    codes of the bounds, after. The quantizer then stands next to the layer and fuses with it.
    """
    params = QuantParams.of(b.root)
    require(b.root.outputs[0].dtype in EIGHT_BIT, "the codes are not 8-bit integers")
    require(keeps_order(params), "the scale is not a positive constant")
    require(params.per_tensor, "the scale is not per tensor")
    require(x.source.dtype == params.scale.dtype == DataType.FLOAT, "the type is not float32")
    require(not has_own_precision(b.root), "the quantizer divides in another type")
    low, high = known(code_bounds(x.node, b.root), "a bound is not constant")
    idle = is_idle(x.node, b.root)
    # Given the chance, onnxruntime merges two different pairs and quantizes a float weight.
    require(not borders_float_layer(x.source), "it borders on a float layer")
    before = Dequantized.of(x.source)
    require(not idle or not before or same_params(before.params, params), "it parts two pairs")
    codes = b.like_root(x.source, *b.root.inputs[1:])
    return codes if idle else b.Clip(codes, low, high)


@graph_pass(numerics=EXACT)
def clamped_codes_from_zero(editor: Editor) -> None:
    """Lower the zero point of clamped uint8 codes until the least of them is 0.

    After a Relu, symmetric codes run from 128 to 255. As 0 to 127 they stand for the same
    numbers, and are too small to saturate a uint8 x int8 kernel.
    """
    order = node_order(editor)
    clamped = [node for node in order if node.op_type == "Clip" and _floor(operand(node))]
    for region in regions(clamped, DataType.UINT8):
        if least := _least_code(region):
            recode(editor, region, order, Conversion(partial(_lowered, least)))


def _lowered(amount: int, codes: Array) -> Array:
    return codes - np.uint8(amount)


def _floor(codes: Value) -> int:
    """The lower bound of the Clip that alone reads a quantizer's codes, else 0."""
    clip = sole_user(codes) if Quantized.of(codes) and codes.dtype == DataType.UINT8 else None
    if clip is None or operator(clip) != "Clip" or operand(clip) is not codes:
        return 0
    # The upper bound must be stated: the quantizer will no longer saturate there.
    bounds = clamp_bounds(clip)
    return int(max(min(bounds), 0)) if bounds and np.isfinite(bounds[1]) else 0


def _least_code(region: Region) -> int:
    """A bound on every code and zero point of the region, once its quantizers are clamped."""
    floors = [_floor(node.outputs[0]) for node in region.nodes(*QUANTIZE)]
    for node, own in region.ties.items():
        if len(ties(node)) > 1 or (node.domain and operator(node) not in QUANTIZE + DEQUANTIZE):
            return 0
        for tie in own:
            stated = [input_at(node, position) for position in (*tie.codes, *tie.zero_points)]
            floors += [
                int(constant.array.min(initial=255))
                for constant in map(Const.of, stated)
                if constant
            ]
    return min(floors) if all(region.zero_points()) else 0
