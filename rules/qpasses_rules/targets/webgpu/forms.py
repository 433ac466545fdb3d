"""Float operators that the provider has no kernel for, in terms of those that it has."""

from functools import reduce

from onnx_ir import Value

from qpasses.rewrite import EXACT, ROUNDING, Builder, any_of, known, lowering


@lowering(any_of("Round"), numerics=EXACT)
def round_by_floor(b: Builder, x: Value) -> Value:
    """Round is Floor, plus 1 above a half, and at a half if the floor is odd."""
    floor = b.Floor(x)
    rest = b.Sub(x, floor)
    parity = b.Sub(floor, b.Mul(b.Floor(b.Mul(floor, 0.5)), 2.0))
    not_above = b.Where(b.Less(rest, 0.5), floor, b.Add(floor, parity))
    # An infinity leaves NaN as its rest, for which every comparison is false.
    finite = b.Where(b.Greater(rest, 0.5), b.Add(floor, 1.0), not_above)
    return b.Where(b.Greater(rest, 0.0), finite, floor)


@lowering(any_of("Mean", "Sum"), numerics=ROUNDING)
def sum_by_additions(b: Builder) -> Value:
    """Sum is a chain of Add, and Mean divides that by the count."""
    terms = [term for term in b.root.inputs if term is not None]
    total = reduce(b.Add, terms)
    return b.Div(total, len(terms)) if b.root.op_type == "Mean" else total


@lowering(any_of("Sign"), numerics=EXACT)
def sign_by_comparison(b: Builder, x: Value) -> Value:
    """Sign is 1 above 0, -1 below it, and otherwise the value itself."""
    one = b.constant(1, known(x.dtype, "the type is unknown"))
    return b.Where(b.Greater(x, 0), one, b.Where(b.Less(x, 0), -1, x))


@lowering(any_of("IsNaN"), numerics=EXACT)
def nan_by_comparison(b: Builder, x: Value) -> Value:
    """IsNaN holds where a value is not equal to itself."""
    return b.Not(b.Equal(x, x))
