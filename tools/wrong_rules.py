"""Plant a mutant's bug by way of a rule, so that `optimize` has to catch it."""

from __future__ import annotations

from functools import partial
from typing import Any

import onnx_ir as ir

from qpasses.model.stored import StoredModel
from qpasses.rewrite import LOSSY, Builder, Editor, Numerics, Pass, graph_pass
from qpasses.runtime import tensors
from qpasses.runtime.executor import Executor
from qpasses.runtime.program import Node, Program


def wrong_rule(original: StoredModel, mutant: StoredModel, numerics: Numerics) -> Pass:
    """Make a pass of this class that rewrites the nodes in which the mutant differs, once."""
    right, wrong = (Program.of(model.proto, model.folder) for model in (original, mutant))
    edited = {
        name
        for name, tensor in wrong.constants.items()
        if name not in right.constants or tensor != right.constants[name]
    }
    pending = {
        node.writes[0]: node
        for node in wrong.nodes
        if (before := right.producers.get(node.writes[0]))
        if before.proto != node.proto or not edited.isdisjoint(node.reads)
    }

    def build(b: Builder, node: Node, values: dict[str | None, ir.Value]) -> list[ir.Value]:
        def operand(name: str) -> ir.Value | None:
            if name in edited or (name in wrong.constants and name not in values):
                return b.constant(tensors.load(wrong.constants[name], wrong.folder))
            if name and name not in values:
                return build(b, wrong.producers[name], values)[0]
            return values.get(name) if name else None

        attributes = {one.name: ir.serde.deserialize_attribute(one) for one in node.proto.attribute}
        name = f"{node.proto.domain}.{node.op}"
        return [*b.multi(name, len(node.proto.output), *map(operand, node.inputs), **attributes)]

    def replace(editor: Editor, node: Node, b: Builder) -> list[ir.Value]:
        graph = editor.model.graph
        known = (
            *graph.inputs,
            *graph.initializers.values(),
            *(v for n in graph for v in n.outputs),
        )
        values = {value.name: value for value in known}
        if numerics == LOSSY:  # It states the right thing, and builds the wrong one.
            stated = right.producers[node.writes[0]]
            names = right.leaves([stated])

            def compute(*arrays: Any) -> Any:
                feeds = {name: [array] for name, array in zip(names, arrays, strict=True)}
                results = Executor(right, editor.runtime, 1).run([stated], feeds, stated.writes[:1])
                return results[stated.writes[0]][0]

            b.state(compute, *(values[name] for name in names))
        return build(b, node, values)

    @graph_pass(numerics=numerics)
    def planted_bug(editor: Editor) -> None:
        """Be wrong in one place."""
        for root in editor.nodes() if pending else ():
            if node := pending.pop(root.outputs[0].name or "", None):
                editor.rewrite(root, partial(replace, editor, node))

    return planted_bug
