"""Branches that are always taken, and local functions."""

from collections import Counter

from onnx_ir import Model, Value

from qpasses.graph.operators import RANDOM, attribute
from qpasses.graph.structure import subgraphs, walk
from qpasses.rewrite import EXACT, Builder, Const, Editor, graph_pass, require, rule
from qpasses.rewrite.inline import inline_branch, inline_call


@rule(lambda op, condition: op.If(condition), numerics=EXACT)
def inline_constant_if(b: Builder, condition: Const) -> list[Value | None]:
    """Replace an If with a constant condition by the branch it takes, under fresh names."""
    inner = {node.name for node in walk([b.root])}
    require(inner.isdisjoint(b.options.keep), "a node within it is kept")
    draws = (
        not RANDOM.isdisjoint(node.op_type for node in walk(body)) for body in subgraphs(b.root)
    )
    require(not all(draws), "validation could not tell whose random numbers remain")
    taken = "else_branch" if condition.is_all(False) else "then_branch"
    return inline_branch(b, attribute(b.root, taken))


@graph_pass(numerics=EXACT)
def inline_functions(editor: Editor) -> None:
    """Inline the local functions that are called once or are one node long.

    The rules can then reach into them, and the model does not grow. Others stay as they are.
    """
    model = editor.model
    if not model.functions:
        return
    bodies = (node for function in model.functions.values() for node in walk(function))
    calls = Counter(node.op_identifier() for node in (*editor.nodes(), *bodies))
    for node in editor.nodes():
        function = model.functions.get(node.op_identifier())
        if function is None or node.graph is None:
            continue
        if calls[function.identifier()] == 1 or len(list(walk(function))) == 1:
            inline_call(editor, node)


@graph_pass(numerics=EXACT)
def remove_unused_functions(editor: Editor) -> None:
    """Remove the local functions that nothing calls."""
    for name in _unused_functions(editor.model):
        del editor.model.functions[name]
        editor.count_edit()


def _unused_functions(model: Model) -> list[tuple[str, str, str]]:
    unused = dict(model.functions)
    pending = [model.graph]
    while pending and unused:
        called = (unused.pop(node.op_identifier(), None) for node in walk(pending.pop()))
        pending += [function.graph for function in called if function is not None]
    return list(unused)
