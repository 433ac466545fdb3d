"""Store facts on values. Stored shapes are never trusted: only the model's inputs are."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from qpasses.graph.caches import SharedSizes, shared_sizes
from qpasses.graph.contents import MAX_ELEMENTS, TRACKED_TYPES, contents, set_contents
from qpasses.graph.inference import (  # noqa: F401
    control_flow,
    elementwise,
    layers,
    movement,
    shapes,
)
from qpasses.graph.inference.described import infer_described
from qpasses.graph.inference.facts import TRANSFERS
from qpasses.graph.inference.from_schema import SchemaInference
from qpasses.graph.inference.symbols import Symbols
from qpasses.graph.operators import operator, signature_of
from qpasses.graph.sizes import Dim, Dims, dims
from qpasses.graph.structure import graphs, walk
from qpasses.ops import Fact


class Inference:
    def __init__(self) -> None:
        self.symbols = Symbols()
        self._schemas = SchemaInference()

    def infer_model(self, model: ir.Model) -> None:
        shared = shared_sizes(model.graph)
        for graph in graphs(model.graph):
            for value in graph.initializers.values():
                tensor = value.const_value
                if tensor is not None and value.shape is None and not value.is_graph_input():
                    value.type = ir.TensorType(tensor.dtype)
                    value.shape = ir.Shape(tensor.shape.numpy())
            for value in graph.inputs:
                # A loop may feed its body another shape on each trip, whatever the body declares.
                trusted = graph is model.graph and isinstance(value.type, ir.TensorType)
                declared, value.shape = self._declared(value, shared) if trusted else None, None
                self._store(value, Fact(value.type, declared))
        for node in walk(model.graph):
            for value in node.outputs:
                value.shape = None  # A stored name could pass for one of our symbols.
            self.infer(node)

    def infer(self, node: ir.Node) -> bool:
        """Bring the node's outputs up to date with its inputs; say whether any changed."""
        facts = self._facts(node)
        changed = False
        for position, value in enumerate(node.outputs):
            fact = facts[position] if position < len(facts) else Fact(None)
            changed |= self._store(value, fact)
        return changed

    def _facts(self, node: ir.Node) -> list[Fact]:
        try:
            found = TRANSFERS.get(operator(node), infer_described)(node, self.symbols)
        except (IndexError, ValueError, ZeroDivisionError):
            return []  # The node cannot run on these shapes; it may sit in a branch not taken.
        if found is not None:
            return found if isinstance(found, list) else [found]
        signature = signature_of(node)
        return self._schemas.infer(node, signature) if signature else []

    def _declared(self, value: ir.Value, shared: SharedSizes) -> list[Dim | None] | None:
        """Give the fixed sizes. Runtimes do not enforce names, so only `shared` ones are alike."""
        if value.shape is None:
            return None
        sizes: list[Dim | None] = []
        for axis, size in enumerate(value.shape):
            if name := shared.get((value, axis)):
                sizes.append(self.symbols.opaque("declared", name, axis))
            else:
                sizes.append(size if isinstance(size, int) and size >= 0 else None)
        return sizes

    def _store(self, value: ir.Value, fact: Fact) -> bool:
        dtype, shape = value.dtype, dims(value)
        elements = contents(value) if dtype in TRACKED_TYPES else None
        if not isinstance(fact.type, ir.DataType):
            value.type = fact.type or value.type
        elif fact.type != dtype or not isinstance(value.type, ir.TensorType):
            value.type = ir.TensorType(fact.type)
        sizes = None if fact.dims is None or not value.type else self._named(value, fact.dims)
        if changed := sizes != shape:
            value.shape = None if sizes is None else ir.Shape(sizes)
        if value.dtype in TRACKED_TYPES:
            followed = fact.contents is not None and len(fact.contents) <= MAX_ELEMENTS
            set_contents(value, fact.contents if followed else None)
            changed |= elements != contents(value)
        return changed or dtype != value.dtype

    def _named(self, value: ir.Value, sizes: Sequence[Dim | None]) -> Dims:
        # A value that keeps its name keeps its meaning, so the name identifies its sizes.
        return tuple(
            self.symbols.opaque(value.name, axis) if size is None else size
            for axis, size in enumerate(sizes)
        )
