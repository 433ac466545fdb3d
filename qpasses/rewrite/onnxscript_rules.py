"""Run an onnxscript `RewriteRule` as one of ours."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx_ir as ir

from qpasses.base.errors import RuleError
from qpasses.graph.operators import operator
from qpasses.rewrite.builder import Builder
from qpasses.rewrite.matching import trace
from qpasses.rewrite.pattern import any_of
from qpasses.rewrite.refusal import known, require
from qpasses.rewrite.steps import Replacement, Rule
from qpasses.validation.numerics import Numerics

if TYPE_CHECKING:
    from onnxscript.rewriter import RewriteRule


def from_onnxscript(
    foreign: RewriteRule, name: str, numerics: Numerics = Numerics.ROUNDING
) -> Rule:
    """Wrap an onnxscript rule. It promises nothing, so by default it is held to rounding."""
    root = foreign._target_pattern.output_nodes[0].op_identifier()
    if root is None or foreign.as_function:
        raise RuleError(f"rule {name}: its root must be one operator, and its result plain nodes")

    def replace(b: Builder) -> Replacement:
        assert b.root.graph is not None
        found = known(foreign.try_rewrite(b.model, b.root.graph, b.root), "it does not match")
        try:
            # onnxscript takes such an initializer for a constant.
            require(not any(map(_reads_default, found.match.nodes)), "an input can be overridden")
            copies = _rebuild(b, [*found.new_initializers], [*found.new_nodes])
        finally:
            for node in found.new_nodes:
                node.resize_inputs(0)
        pairs = zip(found.match.outputs, found.new_outputs, strict=True)
        results = {old: copies.get(new, new) for old, new in pairs}
        own = [results.pop(value, None) for value in b.root.outputs]
        for old, new in results.items():
            b.also_replace(old, new)
        return own

    return Rule(
        name=name,
        doc=f"An onnxscript rule for {root[1]}.",
        numerics=numerics,
        patterns=[trace(pattern) for pattern in any_of(f"{root[0]}.{root[1]}")],
        parameters={},
        function=replace,
    )


def _reads_default(node: ir.Node) -> bool:
    return any(value and value.is_initializer() and value.is_graph_input() for value in node.inputs)


def _rebuild(
    b: Builder, constants: list[ir.Value], nodes: list[ir.Node]
) -> dict[ir.Value, ir.Value]:
    copies = {value: b.constant(value.const_value) for value in constants}
    for node in nodes:
        if node.op_type == "Constant":
            outputs = [b.constant(ir.convenience.get_const_tensor(node.outputs[0]))]
        else:
            inputs = [value and copies.get(value, value) for value in node.inputs]
            outputs = [*b.multi(operator(node), len(node.outputs), *inputs, **node.attributes)]
        copies.update(zip(node.outputs, outputs, strict=True))
    return copies
