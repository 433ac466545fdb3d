"""Matrix products with a float8 weight and an activation quantized to float8 as it arrives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType, Function, Value

from qpasses.base.errors import UsageError
from qpasses.base.options import Option, Options
from qpasses.graph.operators import attribute
from qpasses.ops import MICROSOFT
from qpasses.rewrite import LOSSY, Array, Builder, Const, known, require, rule
from qpasses_rules.float8.scheme import FLOAT8_OPSET, TYPES, quantize

FLOAT = DataType.FLOAT


class _Factor(NamedTuple):
    """An operand after a trip through float8: in the graph, and as numpy computes it."""

    value: Value
    compute: Callable[[Array], Array]
    """From the layer's activation."""


def _check(options: Options) -> None:
    if options.exact:
        raise UsageError("--float8 changes values, which --exact forbids; pass one of them")
    if options.opset is not None and options.opset < FLOAT8_OPSET:
        raise UsageError(f"--float8 needs opset {FLOAT8_OPSET}; raise --opset or leave it out")


FLOAT8 = Option("float8", "quantize matmuls to float8; lossy", choices=[*TYPES], check=_check)
FLOAT8_SCALE = Option(
    "float8_scale", "from the largest magnitude or the RMS", default="max", choices=["max", "rms"]
)


@rule(
    lambda op, x, y: op.MatMul(x, y),
    lambda op, x, y, bias: op.Gemm(x, y, bias),
    numerics=LOSSY,
    when=FLOAT8,
    options=[FLOAT8_SCALE],
)
def float8_matmul(b: Builder, x: Value, y: Value, bias: Value | None) -> Value:
    """Quantize the float weight of a MatMul or Gemm to float8, and its activation at run time.

    Both come back through DequantizeLinear, since onnxruntime has no float8 matmul on the CPU.
    Each tensor has one scale.
    """
    weight = known(Const.of(y) or Const.of(x), "neither operand is constant")
    activation = x if weight.value is y else y
    require(not Const.of(activation), "both operands are constant")
    require(weight.dtype in (FLOAT, DataType.FLOAT16), "the weight is not float32 or float16")
    b.require_opset(FLOAT8_OPSET, "float8")
    factors = _activation(b, activation), _weight(b, weight.array)
    left, right = factors if activation is x else factors[::-1]
    if b.root.op_type == "MatMul":
        return _product(b, activation, left, right, None)
    alpha, beta, flip_left, flip_right = (
        attribute(b.root, name) for name in ("alpha", "beta", "transA", "transB")
    )

    def gemm(real: Array, offset: Array | float = 0) -> Array:
        rows, columns = left.compute(real), right.compute(real)
        product = (rows.T if flip_left else rows) @ (columns.T if flip_right else columns)
        return np.asarray(alpha * product + (beta and beta * offset), real.dtype)

    b.state(gemm, activation, *filter(None, [bias]))
    return b.cast(b.like_root(left.value, right.value, bias and b.cast(bias, FLOAT)), weight.dtype)


def _integer_product(op: Any, x: Any, w: Any, scale: Any, zero: Any) -> Any:
    codes, x_scale, x_zero = op.DynamicQuantizeLinear(x, _outputs=3)
    return op.Mul(op.Cast(op.MatMulInteger(codes, w, x_zero, zero)), op.Mul(x_scale, scale))


def _fused_product(op: Any, x: Any, w: Any, scale: Any, zero: Any, bias: Any) -> Any:
    codes, x_scale, x_zero = op.DynamicQuantizeLinear(x, _outputs=3)
    return op.MatMulIntegerToFloat(codes, w, x_scale, scale, x_zero, zero, bias, _domain=MICROSOFT)


def _whole_layer(op: Any, x: Any, w: Any, scale: Any, zero: Any, bias: Any) -> Any:
    return op.DynamicQuantizeMatMul(x, w, scale, zero, bias, _domain=MICROSOFT)


@rule(
    _integer_product,
    _fused_product,
    _whole_layer,
    numerics=LOSSY,
    when=FLOAT8,
    options=[FLOAT8_SCALE],
)
def float8_dynamic_matmul(
    b: Builder, x: Value, w: Const, scale: Const, zero: Const | None, bias: Value | None
) -> Value:
    """Move a dynamically quantized matmul from 8-bit integers to float8.

    The weight's real values are quantized again, so its error adds to that of its integers.
    """
    per_column = scale.size == 1 or scale.shape[-1] == scale.size == w.shape[-1]
    require(per_column and len(scale.shape) <= len(w.shape), "the scale is not per column")
    b.require_opset(FLOAT8_OPSET, "float8")
    real = (w.array.astype(np.float32) - (zero.array if zero else 0)) * scale.array
    return _product(b, x, _activation(b, x), _weight(b, real), bias)


def _product(b: Builder, x: Value, left: _Factor, right: _Factor, bias: Value | None) -> Value:
    def matmul(real: Array, offset: Array | float = 0) -> Array:
        return np.asarray(left.compute(real) @ right.compute(real) + offset, real.dtype)

    b.state(matmul, x, *filter(None, [bias]))
    product = b.MatMul(left.value, right.value)
    return b.cast(product if bias is None else b.Add(product, bias), x.dtype or FLOAT)


def _weight(b: Builder, real: Array) -> _Factor:
    require(np.isfinite(real).all(), "the weight is not finite")
    codes, scale = quantize(real, *_scheme(b))
    return _Factor(b.DequantizeLinear(codes, scale), lambda _: _dequantize(codes, scale))


def _activation(b: Builder, x: Value) -> _Factor:
    from qpasses_rules.float8 import functions

    dtype, method = _scheme(b)
    function = functions.by_maximum if method == "max" else functions.plain
    codes, scale, zero_point = _inline(b, function(dtype).function_ir, x)
    value = b.DequantizeLinear(codes, scale, zero_point)
    return _Factor(value, lambda real: _dequantize(*quantize(real, dtype, method)))


def _inline(b: Builder, function: Function, x: Value) -> list[Value]:
    """Build the body of a function of one input, less the casts that change nothing."""
    built = {function.inputs[0]: x}
    for node in function:
        inputs = [built[value] for value in node.inputs if value is not None]
        if node.op_type == "Constant":
            result = b.constant(node.attributes["value"].as_tensor().numpy())
        elif node.op_type in ("Cast", "CastLike"):
            result = b.cast(inputs[0], DataType(attribute(node, "to", inputs[-1].dtype)))
        else:
            result = b.like(node, *inputs)
        built[node.outputs[0]] = result
    return [built[value] for value in function.outputs]


def _scheme(b: Builder) -> tuple[DataType, str]:
    return TYPES[FLOAT8(b.options)], FLOAT8_SCALE(b.options)


def _dequantize(codes: Array, scale: Array) -> Array:
    return np.asarray(codes.astype(np.float32) * scale)
