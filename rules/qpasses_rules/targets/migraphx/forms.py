"""The forms that MIGraphX parses and fuses."""

from collections.abc import Sequence

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, operator
from qpasses.graph.quantization import DEQUANTIZE
from qpasses.graph.sizes import rank
from qpasses.ops import MICROSOFT
from qpasses.rewrite import (
    EXACT,
    Builder,
    Const,
    Editor,
    any_of,
    graph_pass,
    known,
    lowering,
    require,
)
from qpasses_rules.qdq.signedness import shift_regions


@graph_pass(numerics=EXACT)
def uint8_to_int8(editor: Editor) -> None:
    """Store uint8 codes as int8, whatever their zero point. MIGraphX fuses only int8."""
    shift_regions(editor, DataType.UINT8, lambda region: bool(region.nodes(*DEQUANTIZE)))


@lowering(any_of(f"{MICROSOFT}.MatMulNBits"), numerics=EXACT)
def state_n_bits_layout(b: Builder, x: Value) -> Value:
    """Write out `bits`, and give the weight and zero points the shapes that MIGraphX insists on."""
    require(has_loose_layout(b.root), "the layout is given")
    inputs: list[Value | None] = list(b.root.inputs)
    for position, shape in _packed_shapes(b.root).items():
        packed = known(Const.of(inputs[position]), "the packed weight is not a constant")
        inputs[position] = b.constant(packed.array.reshape(shape))
    return b.like_root(*inputs, bits=attribute(b.root, "bits", 4))


@lowering(any_of(f"{MICROSOFT}.SkipSimplifiedLayerNormalization"), numerics=EXACT)
def state_skip_epsilon(b: Builder) -> Sequence[Value]:
    """Write out the default `epsilon`, which is 1e-12 in onnxruntime and 1e-5 in MIGraphX."""
    root = b.root
    require("epsilon" not in root.attributes, "epsilon is given")
    epsilon = attribute(root, "epsilon")
    return b.multi(operator(root), len(root.outputs), *root.inputs, epsilon=epsilon)


def has_loose_layout(matmul: Node) -> bool:
    return "bits" not in matmul.attributes or bool(_packed_shapes(matmul))


def _packed_shapes(matmul: Node) -> dict[int, tuple[int, ...]]:
    """Give the shape that each packed input should have, where it has one of another rank."""
    block_bytes = attribute(matmul, "block_size") * attribute(matmul, "bits", 4) // 8
    wanted = {1: (attribute(matmul, "N"), -1, block_bytes), 3: (-1,)}
    return {
        position: shape
        for position, shape in wanted.items()
        if (packed := input_at(matmul, position)) is not None
        if packed.dtype == DataType.UINT8 and rank(packed) != len(shape)
    }
