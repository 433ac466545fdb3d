"""Skip connections as codes. Only then does OpenVINO fuse a residual sum into an integer Conv."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.operators import operand, operator, producer
from qpasses.graph.structure import is_read_once
from qpasses.quantization.problem import PLAN
from qpasses.rewrite import LOSSY, Array, Builder, Dequantized, any_of, known, require, rule
from qpasses_rules.quantize.grids import Grid
from qpasses_rules.quantize.layers import UNPLANNED, name_after, planned
from qpasses_rules.quantize.units import Coding


@dataclass(frozen=True)
class Skip:
    position: int
    """Of the operand that has skipped the block."""
    coding: Coding
    """That in which the block's first convolution reads it."""

    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> Skip:
        factors = np.array(plain["factors"], np.float32)
        return cls(plain["skip"], Coding(Grid.spanning(*plain["range"]), factors))


def residual_sums(x: Value) -> dict[Node, int]:
    """Find the Adds of an image and the result of a Conv, each with the position of the image."""
    terms = {use: operand(use.node, 1 - use.idx) for use in x.uses() if operator(use.node) == "Add"}
    return dict(use for use, y in terms.items() if producer(y, "Conv") and is_read_once(y))


@rule(any_of("Add"), numerics=LOSSY, when=PLAN)
def quantize_skip(b: Builder) -> Value:
    """Have a residual sum read the codes that its block reads, as `quantize` planned."""
    skip = known(planned(b, Skip), UNPLANNED)
    coding, x, y = skip.coding, operand(b.root, skip.position), operand(b.root, 1 - skip.position)
    scaled = producer(x, "Mul")
    require(not (scaled and Dequantized.of(operand(scaled))), "the skip is codes already")

    def result(skipped: Array, branch: Array) -> Array:
        return branch + coding.restored(coding.divided(skipped))

    b.state(result, x, y)
    total = b.Add(y, coding.write(b, coding.divide(b, x)))
    name_after(b, b.root)
    return total
