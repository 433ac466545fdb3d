"""Dynamic quantization to float8 as ONNX functions, each from x to y, scale and zero point.

Squares are summed in float64, where none overflows and their order hardly matters, so runtimes
agree on the scale. A scale of 0 becomes 1, so an all-zero input gives zeros. `opset` is that of
the model that will call the function.
"""

# onnxscript reads the inner functions as ONNX, whose types mypy cannot follow.
# mypy: disable-error-code="no-untyped-def"

from functools import cache
from typing import Any, TypeAlias

from onnx_ir import Attr, DataType
from onnxscript import DOUBLE, FLOAT, OnnxFunction, script
from onnxscript.onnx_opset import all_opsets
from onnxscript.values import Opset

from qpasses.base.errors import UsageError
from qpasses_rules.float8.scheme import FLOAT8_OPSET, TYPES, largest, spread

Function: TypeAlias = OnnxFunction[..., Any]

DOMAIN = Opset("qpasses.float8", 1)


@cache
def plain(dtype: DataType, opset: int = FLOAT8_OPSET) -> Function:
    """Scale by the root mean square of all elements: DynamicQuantizeLinearE4M3FN and so on."""
    op, to, typical = _operators(opset), int(dtype), spread(dtype)

    @script(DOMAIN)
    def DynamicQuantizeLinear(x):
        real = op.Cast(x, to=FLOAT.dtype)
        wide = op.Cast(real, to=DOUBLE.dtype)
        rms = op.Sqrt(op.ReduceMean(wide * wide, keepdims=0))
        step = op.Cast(rms, to=FLOAT.dtype) / typical
        scale = op.Where(step == 0.0, 1.0, step)
        zero_point = op.Cast(0.0, to=to)
        y = op.QuantizeLinear(real, scale, zero_point)
        return y, scale, zero_point

    return _named(DynamicQuantizeLinear, dtype)


@cache
def ignoring_nan(dtype: DataType | None = None, opset: int = FLOAT8_OPSET) -> Function:
    """Scale by the root mean square of the elements that are not NaN.

    Without a type this is DynamicQuantizeLinear, which takes one as its attribute `to`. With one
    it is DynamicQuantizeLinearE4M3FNIgnoringNaN and so on.
    """
    op, first_type = _operators(opset), int(min(TYPES.values()))
    spreads = [spread(one) for one in sorted(TYPES.values())]

    @script(DOMAIN)
    def DynamicQuantizeLinear(x, to: int):
        real = op.Cast(x, to=FLOAT.dtype)
        missing = op.IsNaN(real)
        numbers = op.Cast(op.Where(missing, 0.0, real), to=DOUBLE.dtype)
        count = op.ReduceSum(op.Cast(op.Not(missing), to=DOUBLE.dtype), keepdims=0)
        rms = op.Sqrt(op.ReduceSumSquare(numbers, keepdims=0) / count)
        position = op.Constant(value_int=to) - first_type
        step = op.Cast(rms, to=FLOAT.dtype) / op.Gather(op.Constant(value_floats=spreads), position)
        scale = op.Where(step == 0.0, 1.0, step)
        zero_point = op.Cast(0.0, to=to)
        y = op.QuantizeLinear(real, scale, zero_point)
        return y, scale, zero_point

    if dtype is None:
        return DynamicQuantizeLinear
    return _named(_with_type(DynamicQuantizeLinear, dtype), dtype, "IgnoringNaN")


@cache
def by_maximum(dtype: DataType, opset: int = FLOAT8_OPSET) -> Function:
    """Scale by the largest magnitude, which clips nothing: DynamicQuantizeLinearE4M3FNMax."""
    op, to, limit = _operators(opset), int(dtype), largest(dtype)

    @script(DOMAIN)
    def DynamicQuantizeLinear(x):
        real = op.Cast(x, to=FLOAT.dtype)
        step = op.ReduceMax(op.Abs(real), keepdims=0) / limit
        scale = op.Where(step <= 0.0, 1.0, step)
        zero_point = op.Cast(0.0, to=to)
        y = op.QuantizeLinear(real, scale, zero_point)
        return y, scale, zero_point

    return _named(DynamicQuantizeLinear, dtype, "Max")


def _operators(opset: int) -> Any:
    if opset < FLOAT8_OPSET or ("", opset) not in all_opsets:
        raise UsageError(f"opset {opset} has no float8 types, or is newer than onnxscript")
    return all_opsets["", opset]


def _with_type(function: Function, dtype: DataType) -> Function:
    """Write the type wherever the body refers to the attribute `to`, and drop the attribute."""
    spread(dtype)  # Rejects any other type.
    body = function.function_ir
    for node in body:
        for stated in [one for one in node.attributes.values() if one.is_ref()]:
            node.attributes.add(Attr(stated.name, stated.type, int(dtype)))
    del body.attributes["to"]
    return function


def _named(function: Function, dtype: DataType, suffix: str = "") -> Function:
    body = function.function_ir
    body.name += DataType(dtype).name.removeprefix("FLOAT8") + suffix
    return OnnxFunction(DOMAIN, function.function, body, function.source, function.kwargs)
