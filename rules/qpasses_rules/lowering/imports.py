"""Opset imports. Some runtimes refuse a domain they do not know, even if no node uses it."""

from qpasses.graph.structure import walk
from qpasses.rewrite import EXACT, Editor, graph_pass


@graph_pass(numerics=EXACT)
def drop_unused_imports(editor: Editor) -> None:
    """Stop importing the domains that no node belongs to."""
    model = editor.model
    bodies = (model.graph, *model.functions.values())
    used = {"", *(node.domain for body in bodies for node in walk(body))}
    for domain in sorted(set(model.opset_imports) - used):
        del model.opset_imports[domain]
        editor.count_edit()
