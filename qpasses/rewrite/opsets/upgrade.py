"""Raise a model's opset, one redefinition at a time.

onnx's own converter works on a whole serialized model, drops its functions, refuses the operators
that onnxruntime adds to ai.onnx, and changes the values of Resize and QuantizeLinear.
"""

from __future__ import annotations

from dataclasses import replace

import onnx
import onnx_ir as ir

from qpasses.base.errors import IllegalNodesError, UsageError
from qpasses.graph.operators import describe
from qpasses.graph.structure import walk
from qpasses.model.repair import FIRST_OPSET_WITH_AXIS, REPAIRED
from qpasses.ops import MICROSOFT
from qpasses.rewrite.editor import Editor
from qpasses.rewrite.inline import inline_call
from qpasses.rewrite.opsets.changes import CHANGES, ROUND_DIFFERENTLY, Adapter
from qpasses.rewrite.refusal import known
from qpasses.rewrite.steps import graph_pass
from qpasses.validation.numerics import Numerics

OLDEST, NEWEST = 7, 27
"""onnxruntime runs nothing older, and has no quantizers in anything newer."""

_FIRST_IMPORT = 13
"""For a model that had no standard operators."""

_EARLY_AXIS = "its quantizers have an `axis` that its own opset lacks"
_UNCHANGED = "it means the same as it stands"


class _CannotRise(Exception):
    """Some node has no equal in the later opset."""


@graph_pass(numerics=Numerics.EXACT, lowers=True)
def raise_opset(editor: Editor) -> None:
    """Move to the opset that `--opset` asks for or a lowering needs, keeping every value.

    The operators that a later opset defines differently are restated. onnxruntime's AveragePool
    sums in another order from opset 19, so crossing 19 with one counts as rounding.
    """
    asked, current = editor.options.opset, editor.model.opset_imports.get("", 0)
    suspects = editor.nodes() if current < FIRST_OPSET_WITH_AXIS else []
    stand_ins = [node for node in suspects if REPAIRED in node.metadata_props]
    least = FIRST_OPSET_WITH_AXIS if stand_ins else current
    wanted = least if asked is None else asked
    if wanted < current:
        raise UsageError(f"--opset {wanted}: the model has opset {current}, and it can only rise")
    if wanted < least:
        raise UsageError(f"--opset {wanted}: {_EARLY_AXIS}, so it needs opset {least}")
    if wanted == current:
        return
    if wanted > NEWEST:
        raise UsageError(f"--opset {wanted}: onnxruntime can validate up to opset {NEWEST}")
    try:
        if stand_ins:
            _raise(editor, least, _EARLY_AXIS)
            _make_standard(editor, stand_ins)
        if wanted > least:
            _raise(editor, wanted, "--opset asks for it")
    except _CannotRise as obstacle:
        advice = "export it at that opset" if stand_ins else "ask for an earlier one"
        raise UsageError(f"--opset {wanted}: {obstacle}; {advice}") from None


def _make_standard(editor: Editor, stand_ins: list[ir.Node]) -> None:
    """Give the quantizers that `model.repair` moved to onnxruntime's domain back to ONNX's."""
    for node in stand_ins:
        node.domain, node.version = "", FIRST_OPSET_WITH_AXIS
        del node.metadata_props[REPAIRED]
    if not editor.model.functions and all(node.domain != MICROSOFT for node in editor.nodes()):
        del editor.model.opset_imports[MICROSOFT]


def raise_for_lowerings(editor: Editor) -> None:
    """Move to the opset that the waiting lowerings need, if there are any."""
    waiting = [(node, need) for node, need in editor.waiting_for_opset.items() if node.graph]
    editor.waiting_for_opset.clear()
    if not waiting:
        return
    node, need = max(waiting, key=lambda pair: pair[1].opset)
    reason = f"to lower {describe(node)}, {need}"
    try:
        is_first = "" not in editor.model.opset_imports
        _raise(editor, max(need.opset, _FIRST_IMPORT) if is_first else need.opset, reason)
    except _CannotRise as obstacle:
        advice = f"export the model at opset {need.opset}"
        raise IllegalNodesError(f"{reason}, but {obstacle}; {advice}") from None


def _raise(editor: Editor, wanted: int, reason: str) -> None:
    model, start = editor.model, editor.model.opset_imports.get("", 0)
    if 0 < start < OLDEST:
        raise _CannotRise(f"opset {start} is older than onnxruntime's oldest, {OLDEST}")
    if raise_opset.name in (name.replace("-", "_") for name in editor.options.disable):
        raise _CannotRise(f"{raise_opset.name} is disabled")
    editor.step = raise_opset
    changes = [opset for opset in sorted(CHANGES) if start < opset <= wanted]
    _settle_functions(editor, {op_type for opset in changes for op_type in CHANGES[opset]})
    for opset in changes:
        model.opset_imports[""] = opset
        for node in editor.nodes():
            if not node.domain and (adapter := CHANGES[opset].get(node.op_type)):
                if (opset, node.op_type) in ROUND_DIFFERENTLY:
                    editor.step = replace(raise_opset, numerics=Numerics.ROUNDING)
                _adapt(editor, node, adapter)
    _declare(model, wanted)
    editor.stale.update(editor.nodes())
    editor.count_edit()
    editor.history.notes.setdefault("opset", []).append(
        {"from": start, "to": wanted, "reason": reason}
    )


def _adapt(editor: Editor, node: ir.Node, adapter: Adapter) -> None:
    if node.graph is None or editor.rewrite(node, lambda b: known(adapter(b), _UNCHANGED)):
        return
    if (refusal := editor.lowering_refusals.pop(node)) != _UNCHANGED:
        opset = editor.model.opset_imports[""]
        raise _CannotRise(f"{describe(node)} cannot move to opset {opset}: {refusal}")


def _settle_functions(editor: Editor, redefined: set[str]) -> None:
    """Inline the functions that hold a redefined operator, as they share the model's opset."""
    functions = editor.model.functions

    def is_affected(node: ir.Node) -> bool:
        if (function := functions.get(node.op_identifier())) is None:
            return not node.domain and node.op_type in redefined
        return any(map(is_affected, walk(function)))

    def affected_calls() -> list[ir.Node]:
        return [
            node
            for node in editor.nodes()
            if node.op_identifier() in functions and is_affected(node)
        ]

    while calls := affected_calls():
        for call in calls:
            if call.graph is not None and not inline_call(editor, call):
                refusal = editor.lowering_refusals[call]
                raise _CannotRise(f"{describe(call)} cannot be inlined: {refusal}")
    for name in [name for name, body in functions.items() if any(map(is_affected, walk(body)))]:
        del functions[name]


def _declare(model: ir.Model, opset: int) -> None:
    for owner in (model.graph, *(function.graph for function in model.functions.values())):
        owner.opset_imports[""] = opset
        for node in walk(owner):
            if not node.domain:
                node.version = opset
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, needed)
