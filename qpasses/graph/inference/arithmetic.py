"""The integer and boolean arithmetic that shapes go through, on symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from qpasses.graph.contents import TRACKED_TYPES, contents
from qpasses.graph.inference.symbols import Symbols, at_least
from qpasses.graph.sizes import Dim, Dims, exact_quotient, is_nonnegative

_MAX_FACTOR = 2**31


def _less(_: Symbols, left: Dim, right: Dim) -> Dim | None:
    if at_least(left, right):
        return 0
    return 1 if at_least(right, left + 1) else None


def _equal(_: Symbols, left: Dim, right: Dim) -> Dim | None:
    if left == right:
        return 1
    return 0 if at_least(left, right + 1) or at_least(right, left + 1) else None


def _divide(symbols: Symbols, left: Dim, right: Dim) -> Dim | None:
    if isinstance(right, int) and right > 0 and is_nonnegative(left):
        return symbols.floor_quotient(left, right)
    return exact_quotient(left, right)


def _remainder(symbols: Symbols, left: Dim, right: Dim) -> Dim | None:
    if isinstance(right, int) and right > 0 and is_nonnegative(left):
        return left - symbols.floor_quotient(left, right) * right
    return None


def _smaller(symbols: Symbols, left: Dim, right: Dim) -> Dim | None:
    if is_nonnegative(left) and is_nonnegative(right):
        return symbols.minimum(left, right)
    return right if at_least(left, right) else left if at_least(right, left) else None


def _larger(symbols: Symbols, left: Dim, right: Dim) -> Dim | None:
    if right == 0 or left == 0:
        return symbols.positive_part(left + right)
    return left if at_least(left, right) else right if at_least(right, left) else None


# A boolean is always a plain 0 or 1.
_OPERATIONS: dict[tuple[str, int], Callable[..., Dim | None]] = {
    ("Add", 2): lambda _, left, right: left + right,
    ("Sub", 2): lambda _, left, right: left - right,
    ("Mul", 2): lambda _, left, right: left * right,
    ("Div", 2): _divide,
    ("Mod", 2): _remainder,
    ("Min", 2): _smaller,
    ("Max", 2): _larger,
    ("Neg", 1): lambda _, size: -size,
    ("Abs", 1): lambda _, size: size if is_nonnegative(size) else None,
    ("Equal", 2): _equal,
    ("Less", 2): _less,
    ("Greater", 2): lambda symbols, left, right: _less(symbols, right, left),
    ("LessOrEqual", 2): lambda symbols, left, right: _less(symbols, left, right + 1),
    ("GreaterOrEqual", 2): lambda symbols, left, right: _less(symbols, right, left + 1),
    ("Not", 1): lambda _, truth: 1 - truth,
    ("And", 2): lambda _, left, right: left & right,
    ("Or", 2): lambda _, left, right: left | right,
    ("Where", 3): lambda _, choice, yes, no: yes if choice else no,
}


def computed_contents(node: ir.Node, dtype: ir.DataType | None, symbols: Symbols) -> Dims | None:
    """The elements of an elementwise node's result, which must be a scalar or a vector."""
    if dtype not in TRACKED_TYPES:
        return None
    operation = _OPERATIONS.get((node.op_type, len(node.inputs)))
    operands = [known for value in node.inputs if (known := contents(value))]
    if operation is None or len(operands) < len(node.inputs):
        return None
    length = max(map(len, operands))
    stretched = (known * length if len(known) == 1 else known for known in operands)
    results = [operation(symbols, *elements) for elements in zip(*stretched, strict=True)]
    known = tuple(size for size in results if size is not None and fits(size, dtype))
    return known if len(known) == length else None


def fits(size: Dim, dtype: ir.DataType) -> bool:
    """Whether the type holds the size without wrapping around.

    The length of one axis is taken to fit 32 bits, but not what is computed from it.
    """
    if isinstance(size, int):
        low, high = (0, 1) if dtype == ir.DataType.BOOL else (int(dtype.min), int(dtype.max))
        return low <= size <= high
    if dtype == ir.DataType.INT64:
        return all(abs(factor) < _MAX_FACTOR for factor in size.terms.values())
    is_symbol = [(len(monomial), factor) for monomial, factor in size.terms.items()] == [(1, 1)]
    return dtype == ir.DataType.INT32 and is_symbol
