"""`Max(-inf, x)`, which is `x`, but which no runtime's optimizer fuses across."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from qpasses.graph.operators import operator
from qpasses.graph.structure import subgraphs
from qpasses.rewrite import EXACT, Builder, Editor, graph_pass, require
from qpasses.rewrite.provenance import provenance
from qpasses_rules.targets.shared.conditions import is_float, stored


def behind_barriers(b: Builder) -> Sequence[Value]:
    """Rebuild the root so that it reads each float activation through a barrier."""
    root = b.root
    activations = [x for x in root.inputs if x is not None and is_float(x) and not stored(x)]
    require(activations and not subgraphs(root), "it reads no float activation")
    shielded: dict[Value | None, Value] = {x: b.Max(-np.inf, x) for x in dict.fromkeys(activations)}
    inputs = [shielded.get(x, x) for x in root.inputs]
    return b.multi(operator(root), len(root.outputs), *inputs, **root.attributes)


@graph_pass(numerics=EXACT, lowers=True)
def block_fusion(editor: Editor) -> None:
    """Have a node read its activations through `Max(-inf, x)`, so that nothing is fused into it.

    It is tried only where the runtime itself has shown a fault, since most are faulty fusions.
    """
    for node in editor.nodes():
        is_new = block_fusion.name not in provenance(node).rules
        if node.graph is not None and is_new and editor.wants_lowered(node):
            editor.rewrite(node, behind_barriers)
