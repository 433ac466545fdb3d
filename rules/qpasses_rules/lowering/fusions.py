"""Float operators, and forms of them, that only onnxruntime has."""

import math

from onnx_ir import Value

from qpasses.graph.operators import attribute, input_at
from qpasses.graph.sizes import rank
from qpasses.ops import MICROSOFT
from qpasses.ops.contrib import fused_matmul_axes
from qpasses.rewrite import EXACT, ROUNDING, Builder, any_of, known, lowering, require
from qpasses_rules.common.biases import plus
from qpasses_rules.lowering.operands import attributes_except

_FIRST_OPSET_WITH_GELU = 20

# The activations that onnxruntime fuses, and the order of their parameters.
_ACTIVATIONS = {
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "Relu": (),
    "Selu": ("alpha", "gamma"),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": ("alpha",),
}


@lowering(any_of(f"{MICROSOFT}.FusedMatMul", f"{MICROSOFT}.TransposeMatMul"), numerics=ROUNDING)
def lower_fused_matmul(b: Builder) -> Value:
    """FusedMatMul is Transposes, a MatMul and a Mul by `alpha`."""
    left, right = (_transposed(b, x, side) for side, x in zip("AB", b.root.inputs, strict=True))
    product, alpha = b.MatMul(left, right), attribute(b.root, "alpha", 1.0)
    return product if alpha == 1 else b.Mul(product, alpha)


@lowering(any_of(f"{MICROSOFT}.FusedConv"), numerics=ROUNDING)
def lower_fused_conv(b: Builder) -> Value:
    """FusedConv is Conv, the Add of its fourth input, and an activation."""
    window = attributes_except(b.root, "activation", "activation_params")
    total = plus(b, b.Conv(*b.root.inputs[:3], **window), input_at(b.root, 3))
    return _activate(b, total)


@lowering(any_of(f"{MICROSOFT}.FusedGemm"), numerics=EXACT)
def lower_fused_gemm(b: Builder) -> Value:
    """FusedGemm is Gemm and an activation."""
    own = [name for name in b.root.attributes if name.startswith("activation")]
    return _activate(b, b.Gemm(*b.root.inputs, **attributes_except(b.root, *own)))


@lowering(any_of(f"{MICROSOFT}.BiasGelu"), numerics=ROUNDING)
def lower_bias_gelu(b: Builder) -> Value:
    """BiasGelu is an Add and a Gelu."""
    return b.op(f"{MICROSOFT}.Gelu", b.Add(*b.root.inputs))


@lowering(any_of("Gelu", f"{MICROSOFT}.Gelu", f"{MICROSOFT}.FastGelu"), numerics=ROUNDING)
def lower_gelu(b: Builder, x: Value) -> Value:
    """Gelu is `x * (1 + erf(x / sqrt 2)) / 2`. FastGelu adds a bias and puts a tanh for the erf.

    onnxruntime's own become ONNX's Gelu where the opset has one.
    """
    x = plus(b, x, input_at(b.root, 1))
    by_tanh = b.root.op_type == "FastGelu" or attribute(b.root, "approximate") == "tanh"
    if b.root.domain and b.opset >= _FIRST_OPSET_WITH_GELU:
        return b.Gelu(x, approximate="tanh" if by_tanh else None)
    if by_tanh:
        slope = math.sqrt(2 / math.pi)
        curve = b.Tanh(b.Mul(x, b.Add(b.Mul(b.Mul(x, x), 0.044715 * slope), slope)))
    else:
        curve = b.Erf(b.Div(x, math.sqrt(2)))
    return b.Mul(b.Mul(x, b.Add(curve, 1.0)), 0.5)


@lowering(any_of(f"{MICROSOFT}.QuickGelu"), numerics=ROUNDING)
def lower_quick_gelu(b: Builder, x: Value) -> Value:
    """QuickGelu is `x * sigmoid(alpha * x)`."""
    alpha = attribute(b.root, "alpha", 1.702)
    return b.Mul(x, b.Sigmoid(x if alpha == 1 else b.Mul(x, alpha)))


def _transposed(b: Builder, x: Value | None, side: str) -> Value | None:
    flags = attribute(b.root, f"trans{side}"), attribute(b.root, f"transBatch{side}")
    if not any(flags):
        return x
    axes = fused_matmul_axes(known(rank(x), "the rank is unknown"), *flags)
    return x if axes == sorted(axes) else b.Transpose(x, perm=axes)


def _activate(b: Builder, x: Value) -> Value:
    """FusedConv lists the activation's parameters; FusedGemm names them."""
    if not (activation := attribute(b.root, "activation")):
        return x
    require(activation in _ACTIVATIONS, "ONNX has no such activation")
    names = _ACTIVATIONS[activation]
    named = [attribute(b.root, f"activation_{name}") for name in names]
    parameters = attribute(b.root, "activation_params", named)
    return b.op(activation, x, **dict(zip(names, parameters, strict=False)))
