"""Put the body of a local function, or of a branch, in the place of the node that runs it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from qpasses.graph.operators import signature
from qpasses.graph.structure import walk
from qpasses.model.interface import declare_like
from qpasses.rewrite import provenance
from qpasses.rewrite.builder import Builder
from qpasses.rewrite.editor import Editor
from qpasses.rewrite.refusal import require


def inline_call(editor: Editor, call: ir.Node) -> bool:
    """Replace a call of a local function by its body; say whether that happened.

    Calls within the body stay calls, and the function stays in the model.
    """
    model = editor.model
    if (function := model.functions.get(call.op_identifier())) is None:
        return False
    opsets = {**function.opset_imports, **model.opset_imports}
    defaults = {name: attr for name, attr in function.attributes.items() if attr.value is not None}
    given = [*call.inputs, *[None] * len(function.inputs)]

    def build(b: Builder) -> list[ir.Value | None]:
        require(_means_the_same(function, opsets), "the function is written for another opset")
        arguments = dict(zip(function.inputs, given, strict=False))
        copier = _Copier(b, arguments, {**defaults, **call.attributes}, opsets)
        return copier.adopt(function.graph)

    if inlined := editor.rewrite(call, build):
        model.opset_imports.update(opsets)
    return inlined


def inline_branch(b: Builder, branch: ir.Graph) -> list[ir.Value | None]:
    """Add the nodes and constants of a subgraph without inputs; give its results."""
    return _Copier(b).adopt(branch)


def _means_the_same(function: ir.Function, opsets: Mapping[str, int]) -> bool:
    def revision(node: ir.Node, imports: Mapping[str, int]) -> int | None:
        known = signature(node.domain, node.op_type, imports.get(node.domain))
        return known.schema.since_version if known else None

    return all(
        revision(node, function.opset_imports) == revision(node, opsets) for node in walk(function)
    )


@dataclass
class _Copier:
    """Copies nodes under fresh names, with every constant in the form that rules expect."""

    b: Builder
    values: dict[ir.Value, ir.Value | None] = field(default_factory=dict)
    attributes: Mapping[str, ir.Attr] = field(default_factory=dict)
    opsets: Mapping[str, int] = field(default_factory=dict)

    def adopt(self, graph: ir.Graph) -> list[ir.Value | None]:
        for node in self._nodes(graph):
            self.b.adopt(node)
        return self._mapped(graph.outputs)

    def _mapped(self, values: Iterable[ir.Value | None]) -> list[ir.Value | None]:
        return [None if value is None else self.values.get(value, value) for value in values]

    def _nodes(self, graph: ir.Graph) -> list[ir.Node]:
        for value in graph.initializers.values():
            if not value.is_graph_input():
                self.values[value] = self.b.constant(value.const_value)
        return [copy for node in graph if (copy := self._node(node)) is not None]

    def _node(self, node: ir.Node) -> ir.Node | None:
        attributes = [attr for stated in node.attributes.values() if (attr := self._attr(stated))]
        copy = ir.Node(
            node.domain,
            node.op_type,
            self._mapped(node.inputs),
            attributes,
            overload=node.overload,
            outputs=[self._value(value) for value in node.outputs],
            version=self.opsets.get(node.domain, node.version),
            name=self.b.fresh_name(node.op_type),
        )
        provenance.record(copy, provenance.rules_behind([node]))
        if (node.domain, node.op_type) != ("", "Constant") or "sparse_value" in node.attributes:
            return copy
        self.values[node.outputs[0]] = self.b.constant(
            ir.convenience.get_const_tensor(copy.outputs[0])
        )
        return None

    def _value(self, value: ir.Value) -> ir.Value:
        copy = ir.Value(name=value.name and self.b.fresh_name(value.name), type=value.type)
        self.values[value] = copy
        return copy

    def _attr(self, stated: ir.Attr) -> ir.Attr | None:
        if stated.ref_attr_name is not None:
            if (given := self.attributes.get(stated.ref_attr_name)) is None:
                return None
            stated = ir.Attr(stated.name, given.type, given.value)
        if stated.type == ir.AttributeType.GRAPH:
            return ir.AttrGraph(stated.name, self._subgraph(stated.value))
        if stated.type == ir.AttributeType.GRAPHS:
            return ir.AttrGraphs(stated.name, [self._subgraph(graph) for graph in stated.value])
        return stated

    def _subgraph(self, graph: ir.Graph) -> ir.Graph:
        inputs = [self._value(value) for value in graph.inputs]
        nodes = self._nodes(graph)
        outputs = []
        for result in self._mapped(graph.outputs):
            assert result is not None
            if result.producer() not in nodes and result not in inputs:
                own = [ir.Value(name=self.b.fresh_name("result"))]
                name = self.b.fresh_name("Identity")
                nodes.append(
                    ir.Node("", "Identity", [result], outputs=own, version=self.b.opset, name=name)
                )
                result = own[0]
            outputs.append(result)
        duplicate = ir.Graph(inputs, outputs, nodes=nodes, name=graph.name)
        declare_like(duplicate, graph)
        return duplicate
