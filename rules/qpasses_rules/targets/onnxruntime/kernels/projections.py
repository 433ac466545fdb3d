"""An integer matmul and the float arithmetic after it, as one kernel call."""

from dataclasses import dataclass
from typing import Self

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, operand, operator, producer
from qpasses.graph.quantization import is_single
from qpasses.graph.sizes import dims, rank
from qpasses.graph.structure import sole_user, use_count
from qpasses.ops import MICROSOFT
from qpasses.rewrite import EXACT, ROUNDING, Builder, Const, known, require, rule
from qpasses_rules.targets.onnxruntime.channels import Channels, ScaleProduct

MATMUL_TO_FLOAT = f"{MICROSOFT}.MatMulIntegerToFloat"

# Where each fused operator takes the weight's scale and the bias.
_POSITIONS = {MATMUL_TO_FLOAT: (3, 6), f"{MICROSOFT}.DynamicQuantizeMatMul": (2, 4)}


def _columns(matmul: Node) -> Channels | None:
    """The last axis of a product with a matrix."""
    match dims(operand(matmul, 1)), rank(matmul.outputs[0]):
        case (_, int(count)), int(axes):
            return Channels(count, axes, axes - 1)
    return None


def is_mild(factor: Const) -> bool:
    """Tell whether a scale can take the factor and stay far within the range of float32."""
    magnitude = abs(factor.array.astype(float))
    return factor.dtype == DataType.FLOAT and bool(
        ((magnitude > 2**-20) & (magnitude < 2**20)).all()
    )


def _scales_before_bias(node: Node) -> bool:
    """The kernel applies any other scales than these to its result, bias and all."""
    weight_scale = operand(node, _POSITIONS[operator(node)][0])
    has_one_input_scale = operator(node) != MATMUL_TO_FLOAT or is_single(operand(node, 2))
    return has_one_input_scale and rank(weight_scale) in (0, 1)


@dataclass(frozen=True, slots=True)
class Projection:
    """What a fused integer matmul with a matrix gives to its only reader, perhaps transposed."""

    value: Value
    node: Node
    perm: tuple[int, ...] | None
    channels: Channels

    @classmethod
    def of(cls, value: Value | None) -> Self | None:
        if value is None or value.dtype != DataType.FLOAT or not (reader := sole_user(value)):
            return None
        transpose = producer(value, "Transpose")
        perm = attribute(transpose, "perm") if transpose else None
        product = operand(transpose) if transpose and perm else value
        node = producer(product, *_POSITIONS)
        if node is None or node.graph is not reader.graph or use_count(product) != 1:
            return None
        if (columns := _columns(node)) is None or not _scales_before_bias(node):
            return None
        axis = perm.index(columns.axis) if perm else columns.axis
        return cls(value, node, perm, Channels(columns.count, columns.rank, axis))

    @property
    def scale(self) -> Value:
        return operand(self.node, _POSITIONS[operator(self.node)][0])

    @property
    def bias(self) -> Value | None:
        return input_at(self.node, _POSITIONS[operator(self.node)][1])

    def plus(self, b: Builder, addend: Value) -> Value:
        """The projection with one more term in its bias."""
        term = self.channels.vector(b, addend)
        return self.rebuilt(b, self.scale, term if self.bias is None else b.Add(self.bias, term))

    def rebuilt(self, b: Builder, scale: Value, bias: Value | None) -> Value:
        scale_at, bias_at = _POSITIONS[operator(self.node)]
        inputs = [input_at(self.node, position) for position in range(bias_at)]
        inputs[scale_at] = scale
        product = b.like(self.node, *inputs, bias)
        return b.Transpose(product, perm=self.perm) if self.perm else product


@rule(
    lambda op, a, w, za, zw, scale: op.Mul(
        op.Cast(op.MatMulInteger(a, w, za, zw, _outputs=["matmul"]), _outputs=["real"]), scale
    ),
    numerics=EXACT,
)
def fuse_integer_matmul(
    b: Builder, a: Value, w: Value, za: Value | None, zw: Value | None, scale: ScaleProduct,
    matmul: Node, real: Value,
) -> Value:  # fmt: skip
    """Turn MatMulInteger, Cast and Mul into MatMulIntegerToFloat.

    The kernel computes the same `float(sum) * (scale_a * scale_w)`, on each tile while it is
    in cache. Once it is one node, a bias and constant factors can join it.
    """
    require(use_count(matmul.outputs[0]) == use_count(real) == 1, "the sums have another reader")
    require((a.dtype, w.dtype) != (DataType.INT8, DataType.UINT8), "no kernel takes int8 x uint8")
    columns = known(_columns(matmul), "the weight is not a matrix")
    require(columns.fit(scale.value), "the scale is not per column")
    return b.op(MATMUL_TO_FLOAT, a, w, scale.activation, scale.weight_operand(b), za, zw)


@rule(
    lambda op, sums, bias, scale: op.Mul(
        op.Cast(op.Add(sums, bias, _outputs=["total"]), _outputs=["real"]), scale
    ),
    numerics=ROUNDING,
)
def integer_bias_to_float(
    b: Builder, sums: Node, bias: Value, scale: ScaleProduct, total: Value, real: Value
) -> Value:
    """Add the integer bias of an integer matmul or convolution after scaling, so that it fuses.

    `(sum + bias) * scale` is `sum * scale + bias * scale`, and the second product is small.
    """
    require(sums.op_type in ("MatMulInteger", "ConvInteger"), "no integer kernel computes the sum")
    require(use_count(total) == use_count(real) == 1, "the sums have another reader")
    shape = known(dims(bias), "the bias is not a vector")
    require(sum(size != 1 for size in shape) <= 1, "the bias is not a vector")
    scaled = [b.Mul(b.cast(term, DataType.FLOAT), scale) for term in (sums.outputs[0], bias)]
    return b.Add(*scaled)


@rule(lambda op, projection, addend: op.Add(projection, addend), numerics=ROUNDING)
def bias_into_projection(b: Builder, projection: Projection, addend: Value) -> Value:
    """Let a fused integer matmul add the bias that follows it.

    The bits are the same on x86; elsewhere the kernel may multiply and add in one rounding.
    """
    require(projection.channels.fit(addend), "the addend is not per column")
    return projection.plus(b, addend)


@rule(
    lambda op, projection, factor: op.Mul(projection, factor),
    lambda op, projection, factor: op.Div(projection, factor),
    numerics=ROUNDING,
)
def factor_into_projection(b: Builder, projection: Projection, factor: Const) -> Value:
    """Fold a constant factor into the weight scale and bias of a fused integer matmul.

    This is the query scaling of attention, a layer scale, or a batch normalization. The codes
    of the weight do not change.
    """
    require(projection.channels.fit(factor.value), "the factor is not per column")
    require(is_mild(factor), "the scale could leave its range")
    flat = factor.array.reshape(-1 if factor.size > 1 else ())
    bias = None if projection.bias is None else b.like_root(projection.bias, flat)
    return projection.rebuilt(b, b.like_root(projection.scale, flat), bias)
