"""Keep what a model declares about its inputs and outputs apart from what we infer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import NamedTuple

import onnx_ir as ir

from qpasses.graph.inference.engine import Inference
from qpasses.graph.operators import signature_of
from qpasses.graph.structure import graphs, walk
from qpasses.ops import MICROSOFT

_INTERFACE = "qpasses.interface"


class _Declaration(NamedTuple):
    type: ir.TypeProtocol | None
    shape: ir.Shape | None
    doc_string: str | None
    metadata: dict[str, str]

    @classmethod
    def of(cls, value: ir.Value) -> _Declaration:
        return cls(copy(value.type), value.shape, value.doc_string, dict(value.metadata_props))

    def restore(self, value: ir.Value) -> None:
        value.type = self.type or value.type
        value.shape, value.doc_string = self.shape, self.doc_string
        value.metadata_props.update(self.metadata)


@contextmanager
def inferred_view(model: ir.Model, inference: Inference) -> Iterator[None]:
    """Within the block values carry inferred facts; after it, only what the model declared."""
    for graph in graphs(model.graph):
        graph.meta[_INTERFACE] = _interface(graph)
    # A runtime cannot infer these, so their declarations are all it has.
    opaque = {
        value: _Declaration.of(value)
        for node in walk(model.graph)
        if node.domain not in ("", MICROSOFT) and signature_of(node) is None
        for value in node.outputs
    }
    inference.infer_model(model)
    yield
    for graph in graphs(model.graph):
        _forget_facts(graph, opaque)
        interface = (*graph.inputs, *graph.outputs)
        for value in interface:
            value.shape = None
        for value, declaration in zip(interface, graph.meta.pop(_INTERFACE, ()), strict=False):
            declaration.restore(value)


def declare_like(duplicate: ir.Graph, graph: ir.Graph) -> None:
    """Have a subgraph made within the view end up with the declarations of the one it copies."""
    duplicate.meta[_INTERFACE] = graph.meta.get(_INTERFACE) or _interface(graph)


def _interface(graph: ir.Graph) -> list[_Declaration]:
    return [_Declaration.of(value) for value in (*graph.inputs, *graph.outputs)]


def _forget_facts(graph: ir.Graph, declared: dict[ir.Value, _Declaration]) -> None:
    for value in (*graph.initializers.values(), *(out for node in graph for out in node.outputs)):
        if not value.is_graph_output() and not value.is_graph_input():
            value.type = value.shape = None
            if value in declared:
                declared[value].restore(value)
