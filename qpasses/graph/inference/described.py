"""Run the shape inference that comes with an operator's description."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from qpasses.graph.inference.layers import matmul_dims, windowed_dims
from qpasses.graph.inference.symbols import Symbols
from qpasses.graph.operators import attribute, definition, input_at
from qpasses.graph.sizes import dims, exact_quotient
from qpasses.ops import Fact
from qpasses.ops.operator import Shape


def infer_described(node: ir.Node, symbols: Symbols) -> Fact | list[Fact] | None:
    infer = definition(node).infer
    return infer(_Context(node, symbols)) if infer else None


@dataclass(frozen=True)
class _Context:
    """Implements `ops.InferenceContext`."""

    node: ir.Node
    symbols: Symbols

    def __getitem__(self, name: str) -> Any:
        return attribute(self.node, name)

    def __len__(self) -> int:
        return len(self.node.inputs)

    def has(self, name: str | int) -> bool:
        return self._input(name) is not None

    def dtype(self, name: str | int) -> ir.DataType | None:
        return value.dtype if (value := self._input(name)) else None

    def dims(self, name: str | int, rank: int | None = None) -> Shape | None:
        known = dims(self._input(name))
        return [None] * rank if known is None and rank is not None else known

    def broadcast(self, *shapes: Shape | None) -> Shape | None:
        known = [tuple(shape) for shape in shapes if shape is not None]
        return self.symbols.broadcast(*known) if len(known) == len(shapes) else None

    def matmul(self, left: Shape | None, right: Shape | None) -> Shape | None:
        return matmul_dims(tuple(left or ()), tuple(right or ()), self.symbols)

    def windows(self, image: Shape, kernel: Shape) -> Shape:
        return windowed_dims(self.node, tuple(image), kernel, self.symbols)

    def quotient(self, size: Any, divisor: int) -> Any:
        return None if size is None else exact_quotient(size, divisor)

    def _input(self, name: str | int) -> ir.Value | None:
        return input_at(self.node, definition(self.node).position(name))
