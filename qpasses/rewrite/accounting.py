"""Decline a rewrite that overlooks an attribute or an input of a node that it matched.

onnxruntime adds attributes and inputs to its operators without raising their version, so no rule
can list those that it must refuse. Instead the engine notes which ones the rule looks at. ONNX's
own operators are fixed for each opset, and a test holds every built-in rule to them in this way.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from qpasses.graph.operators import definition, signature_of
from qpasses.rewrite.refusal import Refusal


@dataclass
class Reads:
    """The attributes and the positions of the inputs of one node that have been looked at."""

    attributes: set[str] = field(default_factory=set)
    inputs: set[int] = field(default_factory=set)


@contextmanager
def watching(node: ir.Node) -> Iterator[Reads]:
    """Record what the block reads of the node, by whatever accessor."""
    reads, attributes, inputs = Reads(), node.attributes.data, node._inputs
    node.attributes.data, node._inputs = _Attributes(attributes, reads), _Inputs(inputs, reads)
    try:
        yield reads
    finally:
        node.attributes.data, node._inputs = attributes, inputs


@contextmanager
def accounting_for(matched: Sequence[ir.Node], bound: Collection[object]) -> Iterator[None]:
    """Raise Refusal if the block overlooks something. `bound` are the rule's arguments."""
    with ExitStack() as stack:
        seen = {
            node: stack.enter_context(watching(node)) for node in matched if _is_open_ended(node)
        }
        yield
    for node, reads in seen.items():
        for name, stated in node.attributes.items():
            if name not in reads.attributes and not _is_default(node, stated):
                raise Refusal(f"it does not account for the attribute {name!r}")
        for position, name in _optional_inputs(node):
            value = node.inputs[position]
            is_matched = value is None or value in bound or value.producer() in matched
            if position not in reads.inputs and not is_matched:
                raise Refusal(f"it does not account for the input {name!r}")


def _optional_inputs(node: ir.Node) -> Iterator[tuple[int, str]]:
    """List the node's inputs that its operator does not require, by name if they have one."""
    formal = definition(node).inputs.split()
    for position in range(0 if formal[-1].endswith("*") else len(node.inputs)):
        if position >= len(formal):
            yield position, str(position)
        elif formal[position].endswith("?"):
            yield position, formal[position][:-1]


def _is_open_ended(node: ir.Node) -> bool:
    return bool(definition(node).inputs) and signature_of(node) is None


def _is_default(node: ir.Node, stated: ir.Attr) -> bool:
    default = definition(node).defaults.get(stated.name)
    return bool(stated.value == (np.float32(default) if isinstance(default, float) else default))


class _Attributes(dict[str, ir.Attr]):
    def __init__(self, attributes: dict[str, ir.Attr], reads: Reads) -> None:
        super().__init__(attributes)
        self._reads = reads

    def __contains__(self, name: Any) -> bool:
        self._reads.attributes.add(name)  # onnx-ir's mapping asks this before every lookup.
        return super().__contains__(name)


class _Inputs(tuple[ir.Value | None, ...]):
    _reads: Reads

    def __new__(cls, inputs: Iterable[ir.Value | None], reads: Reads) -> _Inputs:
        self = super().__new__(cls, inputs)
        self._reads = reads
        return self

    def __getitem__(self, index: Any) -> Any:
        positions = range(len(self))[index]
        self._reads.inputs.update(positions if isinstance(positions, range) else [positions])
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[ir.Value | None]:
        yield from self[:]
