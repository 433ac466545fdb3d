"""Dimensions as polynomials over symbols, so that `seq + 1 - 1` is known to be `seq`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeAlias, cast

import onnx_ir as ir

PLACEHOLDERS = frozenset({None, "", "?", "*", "-1", "None", "unk", "unknown", "dynamic"})
"""What exporters write for a size that has no name."""

Monomial: TypeAlias = tuple[str, ...]
"""Symbols multiplied together, sorted. The empty one is the number 1."""


class Size(ir.SymbolicDim):
    """An integer known only at run time. Two that compare equal are equal on every run."""

    __slots__ = ("terms",)

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items()))
        super().__init__("+".join(_spell(*term) for term in self.terms.items()))

    @classmethod
    def symbol(cls, name: str) -> Size:
        return cls({(name,): 1})

    def __add__(self, other: Dim) -> Dim:  # type: ignore[override]
        return _collect([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:  # type: ignore[override]
        return _collect(
            (tuple(sorted(mine + theirs)), left * right)
            for mine, left in self.terms.items()
            for theirs, right in _terms(other).items()
        )

    def __neg__(self) -> Dim:  # type: ignore[override]
        return self * -1

    def __sub__(self, other: Dim) -> Dim:  # type: ignore[override]
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:  # type: ignore[override]
        return -self + other

    __radd__ = __add__  # type: ignore[assignment]
    __rmul__ = __mul__  # type: ignore[assignment]


Dim: TypeAlias = int | Size
Dims: TypeAlias = tuple[Dim, ...]


def dims(value: ir.Value | None) -> Dims | None:
    """Give the inferred shape, or None if even the rank is unknown."""
    if value is None or value.shape is None:
        return None
    return cast(Dims, value.shape.dims)


def static_dims(value: ir.Value | None) -> tuple[int, ...] | None:
    """Give the shape, if every size in it is a number."""
    shape = dims(value)
    static = shape is not None and all(isinstance(size, int) for size in shape)
    return cast(tuple[int, ...], shape) if static else None


def static_size(value: ir.Value | None, axis: int) -> int | None:
    """Give the size of an axis, if the value has that axis and its size is a number."""
    shape = dims(value) or ()
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else None


def same_dims(first: ir.Value, second: ir.Value) -> bool:
    """Say whether the two certainly have one shape."""
    return dims(first) is not None and dims(first) == dims(second)


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def product(sizes: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for size in sizes:
        result = result * size
    return result


def is_nonnegative(size: Dim) -> bool:
    """Say whether a size is certainly 0 or more, as every symbol is."""
    return all(factor >= 0 for factor in _terms(size).values())


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Give the quotient, if the divisor plainly goes into the dividend with nothing left over."""
    if divisor == 0:
        return None
    if dividend == divisor:
        return 1
    if len(_terms(divisor)) != 1:
        return None
    ((symbols, divisor_factor),) = _terms(divisor).items()
    quotient = []
    for monomial, factor in _terms(dividend).items():
        rest = list(monomial)
        for symbol in symbols:
            if symbol not in rest:
                return None
            rest.remove(symbol)
        if factor % divisor_factor:
            return None
        quotient.append((tuple(rest), factor // divisor_factor))
    return _collect(quotient)


def _terms(size: Dim) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): size}


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = defaultdict(int)
    for monomial, factor in terms:
        sums[monomial] += factor
    nonzero = {monomial: factor for monomial, factor in sums.items() if factor}
    return Size(nonzero) if any(nonzero) else nonzero.get((), 0)


def _spell(monomial: Monomial, factor: int) -> str:
    return "*".join(monomial if factor == 1 and monomial else (str(factor), *monomial))
