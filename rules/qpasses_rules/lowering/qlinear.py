"""onnxruntime's QLinear operators: a float operator between DequantizeLinear and QuantizeLinear."""

from collections.abc import Callable

from onnx_ir import Value

from qpasses.graph.operators import attribute, input_at, operand
from qpasses.graph.sizes import dims, rank
from qpasses.ops import MICROSOFT
from qpasses.rewrite import EXACT, ONE_STEP, Builder, any_of, known, lowering, require
from qpasses.rewrite.opsets.softmax import softmax_along, softmax_from
from qpasses_rules.lowering.operands import Coded, attributes_except, dequantize, quantize


def _real(b: Builder, first: int) -> Value:
    return dequantize(b, Coded.at(b.root, first))


def _codes(b: Builder, real: Value, scale: int) -> Value:
    return quantize(b, real, operand(b.root, scale), input_at(b.root, scale + 1))


def _float_operator(b: Builder) -> str:
    return b.root.op_type.removeprefix("QLinear")


@lowering(any_of(f"{MICROSOFT}.QLinearAdd", f"{MICROSOFT}.QLinearMul"), numerics=ONE_STEP)
def lower_qlinear_binary(b: Builder) -> Value:
    """QLinearAdd and QLinearMul are Add and Mul between DQ and Q.

    The kernels add the zero point before they round, so a tie may go the other way.
    """
    return _codes(b, b.op(_float_operator(b), _real(b, 0), _real(b, 3)), 6)


@lowering(any_of(f"{MICROSOFT}.QLinearSigmoid", f"{MICROSOFT}.QLinearLeakyRelu"), numerics=EXACT)
def lower_qlinear_activation(b: Builder) -> Value:
    """QLinearSigmoid and QLinearLeakyRelu are the activation between DQ and Q.

    The kernels fill a table of 256 codes in just that way.
    """
    return _codes(b, b.op(_float_operator(b), _real(b, 0), **b.root.attributes), 3)


@lowering(any_of(f"{MICROSOFT}.QLinearConcat"), numerics=EXACT)
def lower_qlinear_concat(b: Builder) -> Value:
    """QLinearConcat is Concat between DQ and Q. The output's parameters come first."""
    parts = [_real(b, first) for first in range(2, len(b.root.inputs), 3)]
    return _codes(b, b.Concat(*parts, **b.root.attributes), 0)


@lowering(any_of(f"{MICROSOFT}.QLinearWhere"), numerics=EXACT)
def lower_qlinear_where(b: Builder, x: Value) -> Value:
    """QLinearWhere is Where between DQ and Q."""
    return _codes(b, b.Where(x, _real(b, 1), _real(b, 4)), 7)


@lowering(any_of(f"{MICROSOFT}.QLinearSoftmax"), numerics=ONE_STEP)
def lower_qlinear_softmax(b: Builder) -> Value:
    """QLinearSoftmax is Softmax between DQ and Q, as defined at the opset its attribute names.

    The kernel multiplies by `floor(1 / scale)` where Q divides by the scale. A probability is at
    most 1, so the two are less than a step apart.
    """
    softmax = softmax_along if attribute(b.root, "opset", 13) >= 13 else softmax_from
    return _codes(b, softmax(b, "Softmax", _real(b, 0), attribute(b.root, "axis", -1)), 3)


@lowering(
    any_of(f"{MICROSOFT}.QLinearAveragePool", f"{MICROSOFT}.QLinearGlobalAveragePool"),
    numerics=ONE_STEP,
)
def lower_qlinear_pool(b: Builder, x: Value) -> Value:
    """QLinearAveragePool and QLinearGlobalAveragePool are the pool between DQ and Q.

    The kernels sum in another order and round ties differently. With `channels_last` the codes
    are transposed on the way in and out.
    """

    def pool(codes: Value) -> Value:
        real = dequantize(b, Coded.at(b.root, 0)._replace(codes=codes))
        window: dict[str, object] = {**attributes_except(b.root, "channels_last")}
        if attribute(b.root, "ceil_mode") and attribute(b.root, "count_include_pad"):
            window |= {"ceil_mode": None, "pads": _pads_with_overhang(b, real)}
        return _codes(b, b.op(_float_operator(b), real, **window), 3)

    return _channels_first(b, x, pool) if attribute(b.root, "channels_last") else pool(x)


@lowering(any_of(f"{MICROSOFT}.QLinearConv"), numerics=EXACT)
def standardize_qlinear_conv(b: Builder, x: Value) -> Value:
    """onnxruntime's own QLinearConv is ONNX's, between Transposes if channels come last."""

    def convolve(codes: Value) -> Value:
        window = attributes_except(b.root, "channels_last")
        return b.QLinearConv(codes, *b.root.inputs[1:], **window)

    return _channels_first(b, x, convolve) if attribute(b.root, "channels_last") else convolve(x)


@lowering(any_of(f"{MICROSOFT}.NhwcMaxPool"), numerics=EXACT)
def lower_nhwc_max_pool(b: Builder, x: Value) -> Value:
    """NhwcMaxPool is MaxPool of the codes between Transposes."""
    return _channels_first(b, x, lambda codes: b.MaxPool(codes, **b.root.attributes))


def _pads_with_overhang(b: Builder, x: Value) -> list[int]:
    """The kernel counts what a last window overhangs as padding. AveragePool would leave it out."""
    kernel = attribute(b.root, "kernel_shape")
    count = len(kernel)
    image = [size for size in (dims(x) or ())[2:] if isinstance(size, int)]
    is_fixed = len(image) == count and attribute(b.root, "auto_pad", "NOTSET") == "NOTSET"
    require(is_fixed, "how far the last window overhangs is unknown")
    pads = list(attribute(b.root, "pads", [0] * 2 * count))
    for axis, stride in enumerate(attribute(b.root, "strides", [1] * count)):
        end = pads[axis] + image[axis]
        last_start = -((kernel[axis] - end - pads[count + axis]) // stride) * stride
        if last_start < end:  # A window that would start in the padding is left out.
            pads[count + axis] = last_start + kernel[axis] - end
    return pads


def _channels_first(b: Builder, x: Value, compute: Callable[[Value], Value]) -> Value:
    kernel = attribute(b.root, "kernel_shape")
    last = len(kernel) + 1 if kernel else known(rank(x), "the rank is unknown") - 1
    computed = compute(b.Transpose(x, perm=[0, last, *range(1, last)]))
    return b.Transpose(computed, perm=[0, *range(2, last + 1), 1])
