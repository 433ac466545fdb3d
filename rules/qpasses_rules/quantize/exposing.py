"""Bring layers into the planner's view, in forms that are no slower if they stay float."""

from collections.abc import Sequence
from math import prod
from string import ascii_letters

from onnx_ir import DataType, Model, Node, Value

from qpasses.graph.inference.symbols import at_least
from qpasses.graph.operators import attribute, integers, weight_position
from qpasses.graph.sizes import dims, rank
from qpasses.graph.structure import walk
from qpasses.rewrite import (
    EXACT,
    ROUNDING,
    Builder,
    Editor,
    Option,
    any_of,
    graph_pass,
    known,
    require,
    rule,
)
from qpasses.rewrite.inline import inline_call
from qpasses_rules.quantize.layers import float_constant

EXPOSE = Option("expose_layers", "write layers in the forms that can be quantized", commands=())


@graph_pass(numerics=EXACT, when=EXPOSE)
def inline_layer_functions(editor: Editor) -> None:
    """Inline the local functions that hold a layer, since each call needs a range of its own."""
    for node in editor.nodes() if editor.model.functions else ():
        if node.graph is not None and _calls_layer(node, editor.model):
            inline_call(editor, node)


def _calls_layer(call: Node, model: Model) -> bool:
    return any(
        weight_position(node) is not None
        or node.op_type in ("Einsum", "Gather")
        or _calls_layer(node, model)
        for node in walk(model.functions.get(call.op_identifier(), ()))
    )


@rule(lambda op, first, second: op.Einsum(first, second), numerics=ROUNDING, when=EXPOSE)
def einsum_as_matmul(b: Builder, first: Value, second: Value) -> Value:
    """Write an Einsum of an activation and a weight as a MatMul, with the weight on the right.

    An axis that both operands and the result have, such as the heads, stays an axis of the weight.
    """
    *terms, result = known(_spelled_out(b.root), "the ranks are unknown")
    order = -1 if float_constant(first) else 1
    (x, w), (of_x, of_w) = (first, second)[::order], terms[::order]
    weight = known(float_constant(w), "no operand is a float32 weight")
    sizes = dict(zip(of_w, weight.shape, strict=True))
    heads = [label for label in result if label in of_x and label in of_w]
    rows = [label for label in result if label not in of_w]
    columns = [label for label in result if label not in of_x]
    summed = [label for label in of_x if label in of_w and label not in result]
    counts = len(heads + rows + summed), len(heads + summed + columns)
    require(summed and columns and counts == (len(of_x), len(of_w)), "it is no matrix product")
    pairs = zip(of_x, dims(x) or (), strict=True)
    is_spread = any(
        size != sizes[label] and 1 in (size, sizes[label])
        for label, size in pairs
        if label in summed
    )
    require(not is_spread, "a summed axis is broadcast")

    depth, width = (prod(sizes[label] for label in some) for some in (summed, columns))
    outer = [*rows[:-1], *heads, *rows[-1:]] if heads else rows
    x = _transposed(b, x, of_x, outer + summed)
    x = b.Reshape(x, [0] * len(outer) + [depth]) if summed[1:] else x
    matrices = _transposed(b, w, of_w, heads + summed + columns)
    matrices = b.Reshape(matrices, [*(sizes[label] for label in heads), depth, width])
    if heads and not rows:
        y = b.Squeeze(b.MatMul(b.Unsqueeze(x, axes=[-2]), matrices), axes=[-2])
    else:
        y = b.MatMul(x, matrices)
    y = b.Reshape(y, [0] * len(outer) + [sizes[label] for label in columns]) if columns[1:] else y
    return _transposed(b, y, outer + columns, result)


@rule(any_of("ReduceMean"), numerics=ROUNDING, when=EXPOSE)
def mean_as_global_pool(b: Builder, x: Value) -> Value:
    """Write the mean of each channel of an image as a GlobalAveragePool, which can read codes."""
    axes = sorted(axis % 4 for axis in integers(b.root, "axes") or ())
    is_image = rank(x) == 4 and x.dtype == DataType.FLOAT and axes == [2, 3]
    require(is_image, "it is no mean over the positions of a float32 image")
    require(all(at_least(size, 1) for size in (dims(x) or ())[1:]), "the image may be empty")
    pooled = b.GlobalAveragePool(x)
    return pooled if attribute(b.root, "keepdims") else b.Flatten(pooled)


def _spelled_out(einsum: Node) -> list[str] | None:
    """Give the labels of each operand and of the result, with letters in place of an ellipsis."""
    equation = attribute(einsum, "equation").replace(" ", "").replace("...", ".")
    operands, arrow, result = equation.partition("->")
    if not arrow:
        once = (label for label in set(operands) if label.isalpha() and operands.count(label) == 1)
        result = "." + "".join(sorted(once))
    terms, ranks = operands.split(","), [rank(value) or 0 for value in einsum.inputs]
    if not all(ranks):
        return None
    counts = [(axes - len(t) + 1) * ("." in t) for axes, t in zip(ranks, terms, strict=True)]
    spare = "".join(letter for letter in ascii_letters if letter not in equation)
    pairs = zip([*terms, result], [*counts, max(counts)], strict=True)
    return [term.replace(".", spare[:count][::-1]) for term, count in pairs]


def _transposed(b: Builder, x: Value, labels: Sequence[str], wanted: Sequence[str]) -> Value:
    perm = [labels.index(label) for label in wanted]
    return x if perm == sorted(perm) else b.Transpose(x, perm=perm)
