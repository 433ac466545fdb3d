"""How much arithmetic a sample asks of a model: counted, so that no verdict depends on a clock."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx

from qpasses.ops import Trait
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Node, Program

LIGHT = 2**30
"""Multiplications: some 0.05 s."""
_AFFORDABLE = 2**32
_PER_ELEMENT = 128
"""The steps between two layers cost as much as this many multiplications for each element."""


@dataclass(frozen=True)
class Work:
    """What one sample took."""

    sample: Sample
    each: list[int]
    """By the position of a node, its multiplications."""

    @cached_property
    def so_far(self) -> list[int]:
        return list(itertools.accumulate(self.each))

    @classmethod
    def of(cls, program: Program, sample: Sample, counts: Mapping[str, Any]) -> Work:
        """Add up the extra outputs of `counting`."""
        each = [0] * (max((node.position for node in program.nodes), default=0) + 1)
        for name, node in _layers(program).items():
            each[node.position] = int(counts.get(name, 0)) * _cost(node, program)
        return cls(sample, each)

    @property
    def is_heavy(self) -> bool:
        return self.so_far[-1] > _AFFORDABLE

    def on(self, sample: Sample, position: int = -1) -> float:
        """Estimate what another sample takes as far as a node, by the input that grows most."""
        growth = (_growth(old, sample[name]) for name, old in self.sample.items())
        # A later phase of a rewrite may have more nodes than the model that was measured.
        done = self.so_far[min(position, len(self.each) - 1)]
        return done * max((ratio for ratio in growth if ratio != 1), default=1)

    def share(self, sample: Sample, position: int) -> float:
        """Give the work as far as a node, over the most that an unusual sample is worth."""
        return self.on(sample, position) / max(_AFFORDABLE, self.so_far[-1])


def counting(program: Program) -> Program:
    """Give the program with the number of elements of each layer's result as extra outputs."""
    if not (layers := _layers(program)):
        return program
    copy = deepcopy(program.model)
    # onnxruntime starts from the last of these. In any other order, results would wait for them.
    for name, node in reversed(layers.items()):
        copy.graph.node.append(onnx.helper.make_node("Size", node.writes[:1], [name]))
        copy.graph.output.add(name=name)
    return Program.of(copy, program.folder, program.owner)


def _growth(old: Any, new: Any) -> float:
    sizes = zip(getattr(old, "shape", ()), getattr(new, "shape", ()), strict=False)
    return float(math.prod(after / max(before, 1) for before, after in sizes if before != after))


def _layers(program: Program) -> dict[str, Node]:
    nodes = program.nodes if "" in program.opsets else []
    layers = (node for node in nodes if node.definition.has(Trait.MATMUL | Trait.CONVOLUTION))
    return {f"{node.writes[0]} (elements)": node for node in layers}


def _cost(node: Node, program: Program) -> int:
    """Estimate the multiplications for one element of a layer's result."""
    sources = program.ancestry([name for name in node.reads if name in program.static])
    names = {*node.reads, *(name for source in sources for name in source.reads)}
    shapes = (program.constants[name].dims for name in names if name in program.constants)
    weight = max(shapes, key=math.prod, default=None) or [1]
    is_column_wise = len(weight) == 2 and not node.attribute("transB")
    return _PER_ELEMENT + math.prod(weight) // max(weight[is_column_wise], 1)
