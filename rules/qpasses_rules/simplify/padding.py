"""Let convolutions and pools do their own padding."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.operators import attribute, input_at, operand, producer
from qpasses.graph.structure import is_read_once
from qpasses.rewrite import EXACT, ROUNDING, Builder, Const, any_of, require, rule
from qpasses_rules.common.borders import Padded, total_pads


def _pool_pads(b: Builder, x: Padded) -> list[int]:
    pads, kernel = total_pads(b, x), attribute(b.root, "kernel_shape")
    narrow = all(pad < size for pad, size in zip(pads, [*kernel, *kernel], strict=True))
    dense = set(attribute(b.root, "dilations") or [1]) == {1}
    require(narrow and dense, "a window could hold nothing but padding")
    return pads


@rule(any_of("Conv"), numerics=ROUNDING)
def pad_into_conv(b: Builder, x: Padded) -> Value:
    """Fold a border of zeros into a Conv."""
    require(x.fill == 0, "the border is not 0")
    return b.like_root(x.source, *b.root.inputs[1:], pads=total_pads(b, x), auto_pad=None)


@rule(any_of("ConvInteger"), numerics=EXACT)
def pad_into_integer_conv(b: Builder, x: Padded) -> Value:
    """Fold a border of the zero point into a ConvInteger, which pads with just that."""
    stated = input_at(b.root, 2)
    zero_point = Const.of(stated)
    matches = zero_point.is_all(x.fill) if zero_point else stated is None and x.fill == 0
    require(matches, "the border is not the zero point")
    return b.like_root(x.source, *b.root.inputs[1:], pads=total_pads(b, x), auto_pad=None)


@dataclass(frozen=True)
class PaddedCodes:
    """The codes of a padded image that a DynamicQuantizeLinear computes, for one reader."""

    value: Value
    node: Node
    image: Padded

    @classmethod
    def of(cls, value: Value) -> Self | None:
        node = producer(value, "DynamicQuantizeLinear")
        image = Padded.of(operand(node)) if node and is_read_once(value) else None
        return cls(value, node, image) if node and image else None


@rule(any_of("ConvInteger"), numerics=EXACT)
def pad_across_dynamic_quantizer(b: Builder, x: PaddedCodes) -> Value:
    """Fold a border of zeros into the ConvInteger that reads it through a dynamic quantizer.

    The quantizer's range always includes 0, so the border changes neither scale nor zero point,
    and its code is the zero point, which the convolution pads with.
    """
    require(x.image.fill == 0, "the border is not 0")
    require(input_at(b.root, 2) is x.node.outputs[2], "the border is not the zero point")
    pads = total_pads(b, x.image)
    codes, scale, zero_point = b.multi("DynamicQuantizeLinear", 3, x.image.source)
    b.also_replace(x.node.outputs[1], scale)
    b.also_replace(x.node.outputs[2], zero_point)
    weight, weight_zero_point = b.root.inputs[1], input_at(b.root, 3)
    return b.like_root(codes, weight, zero_point, weight_zero_point, pads=pads, auto_pad=None)


@rule(any_of("AveragePool"), numerics=ROUNDING)
def pad_into_average_pool(b: Builder, x: Padded) -> Value:
    """Fold a border of zeros into an AveragePool, which must then count it."""
    require(x.fill == 0, "the border is not 0")
    counted = attribute(b.root, "count_include_pad") or not any(attribute(b.root, "pads", ()))
    require(counted, "the pool leaves its own padding out of the count")
    return b.like_root(x.source, pads=_pool_pads(b, x), auto_pad=None, count_include_pad=1)


@rule(any_of("MaxPool"), numerics=EXACT)
def pad_into_max_pool(b: Builder, x: Padded) -> Value:
    """Fold into a MaxPool a border that no element is below.

    The pool's own padding never wins, whereas a border of zeros wins over negative elements.
    """
    dtype = x.source.dtype
    lowest = dtype.min if dtype and dtype.is_integer() else -np.inf
    require(x.fill <= (0 if producer(x.source, "Relu") else lowest), "the border could win")
    require(len(b.root.outputs) == 1, "the indices would change")
    return b.like_root(x.source, pads=_pool_pads(b, x), auto_pad=None)
