"""A local function is its own lowering."""

from qpasses.rewrite import EXACT, Editor, graph_pass
from qpasses.rewrite.inline import inline_call


@graph_pass(numerics=EXACT, lowers=True)
def inline_illegal_calls(editor: Editor) -> None:
    """Replace a call that the target objects to by the body of its local function."""
    for node in editor.nodes() if editor.model.functions else ():
        if node.graph is not None and editor.wants_lowered(node):
            inline_call(editor, node)
