"""Replace a quantizer and the float arithmetic before it by multipliers and shifts."""

from functools import reduce
from typing import Any

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.quantization import QUANTIZE
from qpasses.rewrite import (
    EXACT,
    ONE_STEP,
    Array,
    Builder,
    Const,
    Dequantized,
    QuantParams,
    any_of,
    lowering,
    require,
    rule,
)
from qpasses_rules.integer.expressions import MOST_TERMS, Clamp, ClampedCodes, ClampedSum, Term
from qpasses_rules.integer.fixed_point import (
    MULTIPLIER_BITS,
    is_positive_and_finite,
    multiplier_and_shift,
)
from qpasses_rules.integer.grids import Grid, centered

INT64 = DataType.INT64

_FRACTION_BITS = 16
"""The terms of a sum are added in units of this fraction of an output code."""
_TERM_LIMIT = 2**62 // MOST_TERMS
"""Terms below this cannot overflow int64 when added."""


@lowering(any_of(*QUANTIZE), numerics=ONE_STEP)
def requantize_pair(b: Builder, x: ClampedCodes) -> Value:
    """Requantize with a 31-bit multiplier and a shift in place of a DQ-Q pair.

    This is TensorFlow's UniformRequantize, bit for bit. It rounds ties up where QuantizeLinear
    rounds them to even. A quantizer never decreases, so a Relu or Clip before it equals bounds
    on the codes after it.
    """
    old, new = Grid.under(x.source), _output_grid(b)
    ratio = _ratio(old, new)
    if (ratio == 1).all():
        if old.dtype == new.dtype and (old.zero_point == new.zero_point).all():
            return _bounded(b, x.source.codes, x.clamp, new)
        return _codes(b, centered(b, x.source.codes, old, INT64), x.clamp, new)
    multiplier, shift = multiplier_and_shift(ratio)
    _note(b, x.source.node, x.source, multiplier, shift)
    product = b.Mul(centered(b, x.source.codes, old, INT64), multiplier)
    return _codes(b, _rounding_shift(b, product, MULTIPLIER_BITS - shift), x.clamp, new)


@lowering(any_of(*QUANTIZE), numerics=ONE_STEP)
def requantize_sum(b: Builder, x: ClampedSum) -> Value:
    """Add quantized tensors in fixed point, each with a multiplier and a shift of its own.

    Every term is brought to 1/65536 of an output code, and the total is rounded once. Constant
    factors join the multipliers; constant terms, such as a float bias, become integers.
    """
    new = _output_grid(b)
    total = reduce(b.Add, [_fixed_point(b, x.node, term, new) for term in x.terms])
    return _codes(b, _rounding_shift(b, total, np.array(_FRACTION_BITS)), x.clamp, new)


@lowering(
    lambda op, x: op.QuantizeLinear(
        op.Concat(x, _allow_other_inputs=True, _outputs=["concat"]), _allow_other_inputs=True
    ),
    numerics=EXACT,
)
def quantize_before_concat(b: Builder, concat: Node) -> Value:
    """Quantize each part of a Concat by itself, so that each is requantized, and join the codes."""
    require(QuantParams.of(b.root).per_tensor, "the scale is not per tensor")
    return b.like(concat, *(b.like_root(part, *b.root.inputs[1:]) for part in concat.inputs))


def _bounded_twice(op: Any, x: Any, low: Any, high: Any, floor: Any, ceiling: Any) -> Any:
    codes = op.Cast(op.Clip(x, low, high), _outputs=["narrowing"])
    return op.Clip(op.Cast(codes), floor, ceiling)


@rule(_bounded_twice, numerics=EXACT)
def merge_code_bounds(
    b: Builder, x: Value, low: Const, high: Const, narrowing: Node, floor: Const, ceiling: Const
) -> Value:
    """Make one Clip of two that have only a trip through the type of the codes between them.

    This is what is left of a Relu between two quantizers with the same parameters.
    """
    codes, bounds = narrowing.outputs[0].dtype, np.array([low.array.item(), high.array.item()])
    require(x.dtype == floor.dtype == INT64, "the bounds are not int64")
    survives = codes and codes.is_integer() and codes.min <= bounds[0] <= bounds[1] <= codes.max
    require(survives, "the trip may change a value")
    return b.Clip(x, *bounds.clip(floor.array.item(), ceiling.array.item()))


def _fixed_point(b: Builder, layer: Node, term: Term, new: Grid) -> Value:
    factor, source = term
    if not isinstance(source, Dequantized):
        units = np.rint(factor * source.array.astype(np.float64) / new.scale * 2**_FRACTION_BITS)
        require((abs(units) < _TERM_LIMIT).all(), "a constant term is out of range")
        return b.constant(units, INT64)
    old = Grid.under(source)
    ratio = abs(factor) * _ratio(old, new)
    require(
        is_positive_and_finite(ratio) and ratio.max() < 2**10,
        "a term's scale is out of range of the output's",
    )
    multiplier, shift = multiplier_and_shift(ratio)
    multiplier = np.where(factor < 0, -multiplier, multiplier)
    _note(b, layer, source, multiplier, shift)
    product = b.Mul(centered(b, source.codes, old, INT64), multiplier)
    return b.Div(product, 1 << (MULTIPLIER_BITS - _FRACTION_BITS - shift))


def _output_grid(b: Builder) -> Grid:
    return Grid.of(QuantParams.of(b.root), b.root.outputs[0])


def _ratio(old: Grid, new: Grid) -> Array:
    axes = {parameter.ndim for grid in (old, new) for parameter in (grid.scale, grid.zero_point)}
    require(len(axes - {0}) <= 1, "the two sides are quantized along different axes")
    return np.asarray(old.scale.astype(np.float64) / new.scale)


def _rounding_shift(b: Builder, x: Value, bits: Array) -> Value:
    """`(x + half) >> bits`. Div truncates toward zero, so the remainder is taken off first."""
    divisor = b.constant(1 << bits, INT64)
    raised = b.Add(x, b.constant(1 << (bits - 1), INT64))
    return b.Div(b.Sub(raised, b.Mod(raised, divisor)), divisor)


def _codes(b: Builder, steps: Value, clamp: Clamp, grid: Grid) -> Value:
    if grid.zero_point.any():
        steps = b.Add(steps, grid.zero_point)
    return _bounded(b, steps, clamp, grid)


def _bounded(b: Builder, codes: Value, clamp: Clamp, grid: Grid) -> Value:
    """The codes in the grid's type, held between those of the clamp's two ends."""
    with np.errstate(over="ignore"):
        ends = [np.rint(np.float32(end) / grid.scale) + grid.zero_point for end in clamp]
    low, high = (np.clip(end, grid.dtype.min, grid.dtype.max).astype(np.int64) for end in ends)
    if codes.dtype == grid.dtype and (high - low == grid.dtype.max - grid.dtype.min).all():
        return codes
    wide = b.cast(codes, INT64)
    if np.ptp(low) or np.ptp(high):
        return b.Cast(b.Min(b.Max(wide, low), high), to=grid.dtype)
    return b.Cast(b.Clip(wide, low.min(), high.max()), to=grid.dtype)


def _note(b: Builder, layer: Node, source: Dequantized, multiplier: Array, shift: Array) -> None:
    b.note(
        "requantization",
        layer=layer.name,
        input=source.value.name,
        output=b.root.outputs[0].name,
        multiplier=multiplier.ravel().tolist(),
        shift=shift.ravel().tolist(),
    )
