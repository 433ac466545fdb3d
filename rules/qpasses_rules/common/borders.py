"""A Pad that the convolution or pool after it could do itself."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from onnx_ir import Value

from qpasses.graph.operators import attribute, integers, named_input, operand, producer
from qpasses.graph.sizes import rank
from qpasses.rewrite import Builder, Const, require


@dataclass(frozen=True)
class Padded:
    """An image with a border of one constant around its spatial axes."""

    value: Value
    source: Value
    fill: float
    border: list[int]
    """As a Conv lists it: the beginnings of the spatial axes, then their ends."""

    @classmethod
    def of(cls, value: Value) -> Self | None:
        node = producer(value, "Pad")
        if node is None or attribute(node, "mode") != "constant":
            return None
        pads, axes, count = integers(node, "pads"), integers(node, "axes"), rank(value)
        stated = named_input(node, "constant_value")
        fill = Const.of(stated)
        if not pads or axes is None or not count or (stated is not None and fill is None):
            return None
        sides = np.zeros((2, count), int)
        sides[:, axes or slice(None)] = np.reshape(pads, (2, -1))
        if sides[:, :2].any() or sides.min() < 0:
            return None
        number = fill.array.item() if fill else attribute(node, "value", 0)
        return cls(value, operand(node), number, sides[:, 2:].reshape(-1).tolist())


def total_pads(b: Builder, x: Padded) -> list[int]:
    """Give the pads of the root, with the border added to them."""
    explicit = attribute(b.root, "auto_pad") in ("NOTSET", "VALID")
    require(explicit and not attribute(b.root, "ceil_mode"), "the layer works out its own border")
    own = attribute(b.root, "pads") or [0] * len(x.border)
    return [mine + theirs for mine, theirs in zip(own, x.border, strict=True)]
