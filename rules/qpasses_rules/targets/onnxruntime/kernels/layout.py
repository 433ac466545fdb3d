"""Help onnxruntime keep a run of convolutions channels last.

It cancels Transposes at load by moving them down through elementwise operators. These rules make
the two moves that it does not, and leave the rest to it, so that the values between layers keep
their names and can be validated.
"""

from collections.abc import Iterable
from itertools import islice

from onnx_ir import Node, Value

from qpasses.graph.operators import attribute, operand, operator, producer
from qpasses.graph.quantization import QUANTIZE
from qpasses.graph.sizes import rank
from qpasses.graph.structure import use_count
from qpasses.rewrite import EXACT, Builder, known, require, rule
from qpasses_rules.targets.onnxruntime.kernels.projections import Projection
from qpasses_rules.targets.onnxruntime.kernels.windows import is_dense

# Operators that onnxruntime moves a Transpose through.
_PASSABLE = frozenset({
    "Add", "Clip", "Concat", "Div", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mul",
    "Pad", "Relu", "Sigmoid", "Slice", "Split", "Sub", "Tanh",
})  # fmt: skip
_REACH = 12


def quantize_instead(b: Builder, x: Value, scale: Value, zero: Value) -> tuple[Value, Value]:
    """The codes and zero point of a quantizer on `x` that takes over from one of equal range."""
    codes, new_scale, new_zero = b.multi("DynamicQuantizeLinear", 3, x)
    b.also_replace(scale, new_scale)
    b.also_replace(zero, new_zero)
    return codes, new_zero


@rule(
    lambda op, x: op.Transpose(op.DynamicQuantizeLinear(x, _outputs=["codes", "scale", "zero"])[0]),
    numerics=EXACT,
)
def transpose_before_dynamic_quantize(
    b: Builder, x: Value, codes: Value, scale: Value, zero: Value
) -> Value:
    """Transpose the input of DynamicQuantizeLinear instead of its codes.

    The range of a tensor does not depend on its layout. Floats cost more to move than codes, so
    this pays only where the Transpose then cancels.
    """
    require(use_count(codes) == 1, "the codes have another reader")
    require(_comes_transposed(x), "no Transpose would cancel it")
    return quantize_instead(b, b.like_root(x), scale, zero)[0]


@rule(lambda op, branch, shortcut: op.Add(branch, shortcut), numerics=EXACT)
def residual_to_channels_last(b: Builder, branch: Projection, shortcut: Value) -> Value:
    """Transpose the shortcut of a residual block instead of its branch.

    Where the sum goes on to a channels-last layer, two Transposes become one. A shortcut that is
    channels last already needs no help.
    """
    perm = known(branch.perm, "the branch is not transposed")
    inverse = tuple(map(perm.index, range(len(perm))))
    require(rank(shortcut) == len(perm), "the shortcut is broadcast")
    require(not _comes_transposed(shortcut), "the shortcut comes from a Transpose")
    require(_goes_transposed(b.root.outputs[0], inverse), "the sum is not transposed back")
    total = b.Add(branch.node.outputs[0], b.Transpose(shortcut, perm=inverse))
    return b.Transpose(total, perm=perm)


def has_channels_last_neighbour(codes: Value, last: Node) -> bool:
    """Whether the layer from `codes` to `last` has one beside it that is so, or will be."""
    quantize = producer(codes, "DynamicQuantizeLinear", *QUANTIZE)
    before = _nearby([(operand(quantize) if quantize else codes).producer()], upward=True)
    after = _nearby(last.successors(), upward=False)
    before += [
        neighbour for node in before if node.op_type == "Cast" for neighbour in node.predecessors()
    ]
    after += [
        neighbour for node in after if "Quantize" in node.op_type for neighbour in node.successors()
    ]
    return any(
        node.op_type == "Transpose" or (node.op_type == "ConvInteger" and is_dense(node))
        for node in before + after
    )


def _comes_transposed(value: Value) -> bool:
    return any(operator(node) == "Transpose" for node in _nearby([value.producer()], upward=True))


def _goes_transposed(value: Value, perm: tuple[int, ...]) -> bool:
    return any(
        operator(node) == "Transpose" and tuple(attribute(node, "perm", ())) == perm
        for node in _nearby(value.consumers(), upward=False)
    )


def _nearby(start: Iterable[Node | None], upward: bool) -> list[Node]:
    """These nodes, and the nearest others that a Transpose could reach from them."""
    found = list(filter(None, start))
    for node in islice(found, _REACH):
        if operator(node) in _PASSABLE:
            found += node.predecessors() if upward else node.successors()
    return found
