"""Symbols for the sizes that no polynomial describes."""

from __future__ import annotations

from collections.abc import Hashable

from qpasses.graph.sizes import Dim, Dims, Size


class Symbols:
    def __init__(self) -> None:
        self._by_meaning: dict[Hashable, Size] = {}
        self._broadcast_parts: dict[Size, frozenset[Size]] = {}

    def opaque(self, *meaning: Hashable) -> Size:
        """The same symbol whenever the same meaning is given."""
        if meaning not in self._by_meaning:
            self._by_meaning[meaning] = Size.symbol(f"s{len(self._by_meaning)}")
        return self._by_meaning[meaning]

    def broadcast(self, *shapes: Dims) -> Dims:
        result = shapes[0]
        for shape in shapes[1:]:
            if shape != result:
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
        if len(parts) == 1:
            return left
        result = self.opaque("broadcast", parts)
        self._broadcast_parts[result] = parts
        return result

    def _parts(self, size: Size) -> frozenset[Size]:
        return self._broadcast_parts.get(size) or frozenset({size})
