"""Symbols for the sizes that no polynomial describes. Like every size, none is negative."""

from __future__ import annotations

from collections.abc import Hashable

from qpasses.graph.sizes import Dim, Dims, Size, exact_quotient, is_nonnegative


def at_least(size: Dim, bound: Dim, given: Dims = ()) -> bool:
    """Whether `size >= bound` is certain, knowing that the sizes `given` are not negative.

    An axis of `2n - 1` elements, say, shows that `n >= 1`.
    """
    excess = size - bound
    if isinstance(excess, int):
        return excess >= 0
    return is_nonnegative(excess) or any(
        is_nonnegative(excess * times + (times - 1) - known)
        for known in given
        if not is_nonnegative(known)
        for times in (1, 2)
    )


class Symbols:
    def __init__(self) -> None:
        self._by_meaning: dict[Hashable, Size] = {}
        self._broadcast_parts: dict[Size, frozenset[Size]] = {}
        self._capped: dict[Dim, Dim] = {}
        """The `size` of each `minimum(size, cap)` whose cap is a number above 1."""

    def opaque(self, *meaning: Hashable) -> Size:
        """The same symbol whenever the same meaning is given."""
        if meaning not in self._by_meaning:
            self._by_meaning[meaning] = Size.symbol(f"s{len(self._by_meaning)}")
        return self._by_meaning[meaning]

    def minimum(self, left: Dim, right: Dim, given: Dims = ()) -> Dim:
        """Of two sizes that are not negative."""
        if at_least(left, right, given):
            return right
        if at_least(right, left, given):
            return left
        result = self.opaque("minimum", frozenset({left, right}))
        for size, cap in ((left, right), (right, left)):
            if isinstance(cap, int) and cap > 1:
                self._capped[result] = size
        return result

    def positive_part(self, size: Dim, given: Dims = ()) -> Dim:
        """The larger of the size and 0."""
        if at_least(size, 0, given):
            return size
        return 0 if at_least(0, size) else self.opaque("positive", size)

    def floor_quotient(self, size: Dim, divisor: int) -> Dim:
        """Of a size that is not negative, by a positive number."""
        if divisor == 1:
            return size
        if isinstance(size, int):
            return size // divisor
        exact = exact_quotient(size - size.terms.get((), 0) % divisor, divisor)
        return self.opaque("floor", size, divisor) if exact is None else exact

    def vanishes_with(self, size: Dim, other: Dim) -> bool:
        """Whether `size` is certainly 0 whenever `other` is."""
        if not isinstance(size, Size) or not isinstance(other, Size):
            return False
        return self._parts(other) <= self._parts(size) or exact_quotient(size, other) is not None

    def broadcast(self, *shapes: Dims) -> Dims:
        result = shapes[0]
        for shape in shapes[1:]:
            if shape and shape != result:
                extra = len(shape) - len(result)
                pairs = zip((1,) * extra + result, (1,) * -extra + shape, strict=True)
                result = tuple(self._broadcast_dim(*pair) for pair in pairs)
        return result

    def _broadcast_dim(self, left: Dim, right: Dim) -> Dim:
        if isinstance(left, int):
            return right if left == 1 else left
        if isinstance(right, int):
            return left if right == 1 else right
        # Either may be 1 at run time, so the result is neither of them.
        parts = self._parts(left) | self._parts(right)
        # A capped size broadcasts against the size itself only while it is under the cap.
        parts = frozenset(part for part in parts if self._capped.get(part) not in parts)
        if len(parts) == 1:
            return next(iter(parts))
        result = self.opaque("broadcast", parts)
        self._broadcast_parts[result] = parts
        return result

    def _parts(self, size: Size) -> frozenset[Size]:
        return self._broadcast_parts.get(size) or frozenset({size})
