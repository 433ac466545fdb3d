"""Reshape, Flatten, Squeeze and Unsqueeze: the same elements in the same order."""

from collections.abc import Iterable

from onnx_ir import Node, Value

from qpasses.graph.constants import is_constant
from qpasses.graph.contents import contents
from qpasses.graph.inference.shapes import requested_shape
from qpasses.graph.inference.symbols import at_least
from qpasses.graph.layout import RESHAPING, Reshaped, moves_only_ones
from qpasses.graph.operators import attribute, operand, producer
from qpasses.graph.sizes import Dim, dims
from qpasses.rewrite import EXACT, Builder, Const, any_of, known, require, rule
from qpasses_rules.common.shapes import constant_target, reshape_to, spell_size


class Computed:
    """A value that is not a constant."""

    @staticmethod
    def of(value: Value) -> Value | None:
        return None if is_constant(value) else value


@rule(lambda op, x, target: op.Reshape(x, target), numerics=EXACT)
def reshape_by_constant(b: Builder, x: Value, target: Computed) -> Value:
    """Give a Reshape a constant target where 0 and -1 can stand for its dynamic sizes."""
    after = known(dims(b.root.outputs[0]), "the shape is unknown")
    numbers = constant_target(dims(x), after) or _around_minus_one(b.root)
    return b.Reshape(x, known(numbers, "0 and -1 cannot express the shape"))


def _around_minus_one(reshape: Node) -> list[int] | None:
    """Give the target with its own -1 kept, which then fails on just the inputs it failed on."""
    before, asked = dims(operand(reshape)) or (), requested_shape(operand(reshape, 1)) or ()
    sizes = [size for size in asked if size is not None]
    if len(sizes) < len(asked) or -1 not in sizes:
        return None
    copies = not attribute(reshape, "allowzero")
    if not copies and not _has_no_zero(sizes):
        return None  # Under `allowzero`, onnxruntime solves a -1 even beside a size of 0.
    target = [
        0 if size == 0 and copies else spell_size(size, before[axis:])
        for axis, size in enumerate(sizes)
    ]
    return target if target.count(-1) == 1 else None


@rule(any_of(*RESHAPING, "Transpose"), numerics=EXACT)
def merge_reshapes(b: Builder, x: Reshaped) -> Value:
    """Reshape once where two nodes did.

    The new target is worked out from the shapes, since a 0 in the old one copied a size of the
    tensor in between.
    """
    require(b.root.op_type != "Transpose" or moves_only_ones(b.root), "the Transpose moves data")
    require(not _spreads_attention_mask(b.root, x), "onnxruntime's attention fusion needs both")
    after = dims(b.root.outputs[0])
    if after is not None and (merged := reshape_to(b, x.source, after)):
        return merged
    require(b.root.op_type == "Reshape" and _copies_nothing(b.root), "no one target will do")
    return b.like_root(x.source, b.root.inputs[1])


def _has_no_zero(target: Iterable[Dim]) -> bool:
    return all(size == -1 or at_least(size, 1) for size in target)


def _copies_nothing(reshape: Node) -> bool:
    asked = contents(operand(reshape, 1))
    plain = asked is not None and _has_no_zero(asked)
    return plain or bool(attribute(reshape, "allowzero"))


def _spreads_attention_mask(root: Node, x: Reshaped) -> bool:
    """BERT's `1 - mask[:, None, None, :]`, which onnxruntime recognises node by node."""
    if root.op_type != "Unsqueeze" or not producer(x.value, "Unsqueeze"):
        return False
    if not x.source.is_graph_input() or len(dims(x.source) or ()) != 2:
        return False
    readers = list(root.successors())
    readers += [
        after for reader in readers if reader.op_type == "Cast" for after in reader.successors()
    ]
    return any(reader.op_type == "Sub" and Const.of(reader.inputs[0]) for reader in readers)


@rule(any_of("Range"), numerics=EXACT)
def range_of_scalars(b: Builder) -> Value:
    """Give Range a scalar where it has a constant vector of one element.

    onnxruntime computes with either, but refuses the vector once all three inputs are constant.
    """
    vectors = {
        part.value: part for part in map(Const.of, b.root.inputs) if part and part.shape == (1,)
    }
    require(vectors, "no input is a constant vector")
    scalars: dict[Value | None, Value] = {
        value: b.constant(constant.array.reshape(())) for value, constant in vectors.items()
    }
    return b.like_root(*(scalars.get(value, value) for value in b.root.inputs))
