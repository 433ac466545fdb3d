"""A classifier reads one token of its last layer, so that layer need compute no other."""

from collections import defaultdict

from onnx_ir import Node, Value

from qpasses.graph.operators import attribute, operand, operator
from qpasses.graph.positions import input_axes
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.graph.sizes import dims, rank, static_size
from qpasses.graph.slices import TO_THE_END, windows
from qpasses.graph.structure import use_count
from qpasses.rewrite import ROUNDING, Builder, Const, Dequantized, any_of, known, require, rule


@rule(any_of("Gather", "Slice"), numerics=ROUNDING)
def compute_one_position(b: Builder, x: Value) -> Value:
    """Pick the first or last position ahead of the float layers that compute nothing else.

    An operand of unknown size may broadcast, and only at either end is the pick right both ways.
    """
    axis, index = known(picked(b.root), "it does not pick the first or the last position")
    region = _upstream(b.root, axis)
    require(any(node.op_type == "MatMul" for node in region), "no layer would be spared")
    narrowed: dict[tuple[Value | None, int], Value] = {}

    def narrow(value: Value | None, axis: int) -> Value:
        if (value, axis) not in narrowed:
            narrowed[value, axis] = b.Gather(value, [index], axis=axis)
        return narrowed[value, axis]

    for node, (own, axes) in reversed(region.items()):
        inputs = [narrow(v, axes[at]) if at in axes else v for at, v in enumerate(node.inputs)]
        if node.op_type == "Reshape":
            shape = [0] * (own + 1) + list((dims(node.outputs[0]) or ())[own + 1 :])
            narrowed[node.outputs[0], own] = b.Reshape(inputs[0], shape)
        else:
            narrowed[node.outputs[0], own] = b.like(node, *inputs)
        b.nodes[-1].name = node.name
    return b.like_root(narrow(x, axis), *b.root.inputs[1:])


def picked(node: Node) -> tuple[int, int] | None:
    """Give the axis and the index, 0 or -1, of a node that takes one position of several."""
    count, found = rank(operand(node)), None
    if count and node.op_type == "Gather":
        index = Const.of(operand(node, 1))
        if index and index.size == 1 and index.array.item() in (0, -1):
            found = attribute(node, "axis") % count, int(index.array.item())
    elif count and _fails_on_nothing(node):
        match windows(node):
            case [(axis, 0, 1, 1)]:
                found = axis, 0
            case [(axis, -1, int(end), 1)] if end >= TO_THE_END:
                found = axis, -1
    return found if found and static_size(operand(node), found[0]) not in (0, 1) else None


def _fails_on_nothing(node: Node) -> bool:
    """Tell whether a Slice never gets an empty axis in a run that works, as Gather would not."""
    readers = {operator(reader) for reader in node.outputs[0].consumers()}
    taken = windows(node) or ()
    return readers == {"Squeeze"} or all(static_size(operand(node), w.axis) for w in taken)


def _upstream(pick: Node, axis: int) -> dict[Node, tuple[int, dict[int, int]]]:
    """List the nodes that serve the pick alone, the last first, with their own and inputs' axes."""
    region, wishes, waiting = {}, defaultdict(list), [(operand(pick), axis)]
    while waiting:
        value, axis = waiting.pop()
        wishes[value].append(axis)
        node, is_wanted_whole = value.producer(), wishes[value] != [axis] * use_count(value)
        if node is None or is_wanted_whole or node.graph is not pick.graph or _stays(node, axis):
            continue
        if axes := input_axes(node, axis):
            region[node] = axis, axes
            waiting += ((operand(node, position), inner) for position, inner in axes.items())
    return region


def _stays(node: Node, axis: int) -> bool:
    """A quantized layer stays whole, since its kernel depends on the nodes around it."""
    if operator(node) in (*QUANTIZE, *DEQUANTIZE) or any(map(Dequantized.of, node.inputs)):
        return True
    if node.op_type == "Reshape":
        later = (dims(node.outputs[0]) or ())[axis + 1 :]
        return not all(isinstance(size, int) and size for size in later)
    return "MatMul" in node.op_type and operator(node) != "MatMul"
