"""Sizes for the dimensions that a model leaves open, from the smallest and most telling up."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from qpasses.ops import Role
from qpasses.samples.completion import CACHE
from qpasses.samples.declared import Declared, Shape
from qpasses.samples.roles import Usage

Shapes: TypeAlias = dict[str, tuple[int, ...]]
_Sizes: TypeAlias = dict[str, int]

_HEAVY_ELEMENTS = 100_000
"""Where one item of a batch is this large, the two batch sizes are 2 and 1."""
_SMALLEST = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)
_GROWTH = (8, 16, 32, 64, 128, 224, 256, 384, 512, 1024, 2048, 3000, 4096, 16384, 65536)
"""Powers of two suit strided networks; the others are what image and audio models fix."""
_MAX_GROWN_ELEMENTS = 1 << 20
_EVEN = 16
"""The plain sizes are primes, so one sample has sizes that the usual strides and blocks divide."""
_MAX_TOKENS = 512
_UNKNOWN_RANKS = (2, 1, 3, 4, 0)


class Dimensions:
    def __init__(self, declared: Mapping[str, Declared], usages: Mapping[str, Usage]) -> None:
        self._declared, self._roles = declared, usages

    def attempts(self, length: int | None = None) -> Iterator[tuple[Shapes, Shapes]]:
        """Pairs of shapes for every input. With `length`, sequences are that long."""
        ranks = any(one.shape is None for one in self._declared.values())
        layouts = [self._layout(rank) for rank in _UNKNOWN_RANKS[: None if ranks else 1]]
        choices = [layout.long(length) if length else layout.choices() for layout in layouts]
        seen = []
        for step in itertools.zip_longest(*choices):
            for layout, choice in zip(layouts, step, strict=True):
                if (
                    choice
                    and (pair := (layout.fill(choice[0]), layout.fill(choice[1]))) not in seen
                ):
                    seen.append(pair)
                    yield pair

    def edges(self, like: Shapes, may_be_empty: bool) -> Iterator[Shapes]:
        """Give what deployments add to plain shapes: batches and lengths of 1 and 0, even sizes."""
        layout = self._layout_of(like)
        for sizes in layout.edges(layout.sizes_in(like), may_be_empty):
            yield layout.fill(sizes)
        # Runtimes do not enforce names: the two towers of a model may take different batches.
        shapes = layout.shapes.items()
        yield {
            name: tuple(
                size + at * isinstance(symbol, str)
                for size, symbol in zip(like[name], symbols, strict=True)
            )
            for at, (name, symbols) in enumerate(shapes)
        }

    def long(self, like: Shapes, length: int) -> Iterator[Shapes]:
        """Give the shapes of a plain sample with one open size after another this long."""
        layout = self._layout_of(like)
        return map(layout.fill, layout.stretched(layout.sizes_in(like), length))

    def square(self, like: Shapes, size: int) -> Shapes:
        """Give the shapes of a plain sample with a batch of one, and all else this large."""
        layout = self._layout_of(like)
        return layout.fill(layout.square(size) or layout.sizes_in(like))

    def _layout_of(self, shapes: Shapes) -> _Layout:
        unranked = (name for name, one in self._declared.items() if one.shape is None)
        return self._layout(next((len(shapes[name]) for name in unranked), 0))

    def _layout(self, rank: int) -> _Layout:
        shapes = {
            name: ("",) * rank if one.shape is None else one.shape
            for name, one in self._declared.items()
        }
        demanded: _Sizes = {}
        for name, shape in shapes.items():
            for axis, size in self._roles[name].sizes.items():
                if -len(shape) <= axis < len(shape) and isinstance(symbol := shape[axis], str):
                    demanded[symbol or f"{name} {axis % len(shape)}"] = size
        named = {
            name: tuple(
                _named(size, name, axis, len(shape), demanded) for axis, size in enumerate(shape)
            )
            for name, shape in shapes.items()
        }
        return _Layout(named, self._roles)


def _named(size: int | str, name: str, axis: int, rank: int, demanded: _Sizes) -> int | str:
    """Unnamed sizes on the same axis of different inputs are taken to agree."""
    if isinstance(size, int):
        return size
    unnamed = f"axis {axis}" if rank != 4 or axis == 0 else f"axis {axis} of 4"
    return demanded.get(size or f"{name} {axis}", size or unnamed)


class _Layout:
    """The inputs' shapes, in numbers and symbols."""

    def __init__(self, shapes: dict[str, Shape], usages: Mapping[str, Usage]) -> None:
        masks = {name for name, usage in usages.items() if usage.role == Role.MASK}
        has_tokens = any(usage.role == Role.INDEX for usage in usages.values())
        self._longest = _MAX_TOKENS if has_tokens else _GROWTH[-1]
        caches = {name for name in shapes if CACHE.search(name.lower())}
        if any(len(shapes[name]) > 2 for name in caches):
            # A decoder's mask covers the cache too, even if its length has the name of the tokens'.
            own = {name for name in masks if len(shapes[name]) == 2 and "encoder" not in name}
            tokens = {
                shapes[name][1:] for name, usage in usages.items() if usage.role == Role.INDEX
            }
            shapes = shapes | {
                name: (shapes[name][0], "total length")
                for name in own
                if isinstance(shapes[name][1], str) and shapes[name][1:] in tokens
            }
        self.shapes = shapes
        self._growing = [
            shape[axis]
            for name, shape in shapes.items()
            if (axis := usages[name].grows_along) is not None and -len(shape) <= axis < len(shape)
        ]
        leading = {shape[0] for shape in shapes.values() if len(shape) > 1}
        symbols = [one for one in _symbols(shapes) if not _parts(one, _symbols(shapes))]
        self._batch = [one for one in symbols if one in leading or "batch" in one.lower()][:1]
        cached = _symbols({name: shapes[name] for name in shapes if name in caches})
        fresh = _symbols({name: shapes[name] for name in shapes if name not in caches})
        self._past = [one for one in cached if one not in fresh and one in symbols]
        data = _symbols({name: shapes[name] for name in shapes.keys() - masks})
        # A decoder's mask covers the past and the new tokens, whatever it calls that size.
        self._totals = [one for one in _symbols(shapes) if one not in data and self._past]
        self._open = [one for one in symbols if one not in (*self._batch, *self._totals)]
        self._new = [one for one in self._open if one not in self._past][:1]

    def choices(self) -> Iterator[tuple[_Sizes, _Sizes]]:
        """A model that runs at one size only, or on one item at a time, gets there in the end."""
        for one, other in self._open_sizes():
            for second, batches in itertools.product((other, one), (self._batches(one), (1, 1))):
                yield self._with_batch(one, batches[0]), self._with_batch(second, batches[1])
        yield self._with_batch(self._all(2), 2), self._with_batch(self._all(3), 3)

    def long(self, length: int) -> Iterator[tuple[_Sizes, _Sizes]]:
        sizes = self._with_batch(self._all(1) | dict.fromkeys(self._new, length), 1)
        yield sizes, sizes

    def sizes_in(self, shapes: Shapes) -> _Sizes:
        pairs = (zip(self.shapes[name], shape, strict=True) for name, shape in shapes.items())
        found = {symbol: size for some in pairs for symbol, size in some}
        return {symbol: found[symbol] for symbol in (*self._batch, *self._open)}

    def edges(self, plain: _Sizes, may_be_empty: bool) -> Iterator[_Sizes]:
        one_token = dict.fromkeys(self._new, 1)
        yield self._with_batch(plain, 1)
        yield plain | one_token
        if empty := [one for one in self._open if one in self._past or one in self._growing]:
            own = [one for one in empty if "encoder" not in one]
            yield plain | dict.fromkeys(own if self._past else empty[:1], 0)
        yield self._with_batch(plain | one_token, 1)
        if self._largest_input(plain) < _HEAVY_ELEMENTS:
            yield self._with_batch(self._all(_EVEN), 4)
            if may_be_empty:
                yield self._with_batch(plain, 0)
                yield plain | dict.fromkeys(self._new, 0)

    def square(self, size: int) -> _Sizes:
        return (
            self._with_batch(self._all(size), 1) if self._open else dict.fromkeys(self._batch, size)
        )

    def stretched(self, plain: _Sizes, length: int) -> Iterator[_Sizes]:
        """Lengthen the tokens, then the cache or a second axis."""
        for symbol in (
            list(dict.fromkeys([*self._new, *self._past, *self._open]))[:2] or self._batch
        ):
            yield self._with_batch(plain, 1) | {symbol: length}

    def fill(self, sizes: _Sizes) -> Shapes:
        total = sum(sizes[one] for one in (*self._past[:1], *self._new)) + (not self._new)
        sizes = sizes | dict.fromkeys(self._totals, total)

        def resolve(size: int | str) -> int:
            if isinstance(size, int) or size in sizes:
                return size if isinstance(size, int) else sizes[size]
            return sum(map(resolve, _parts(size, list(sizes))))

        return {name: tuple(map(resolve, shape)) for name, shape in self.shapes.items()}

    def _open_sizes(self) -> Iterator[tuple[_Sizes, _Sizes]]:
        first, second = (self._distinct(self._batches()[0], skip) for skip in (0, 1))
        one_token, no_past = dict.fromkeys(self._new, 1), dict.fromkeys(self._past, 0)
        yield first, second
        for fixed in (one_token, no_past) if self._past else ():
            yield first | fixed, second | fixed
        yield self._all(4), self._all(6)
        for size in _GROWTH:
            square = self._all(size)
            if size > self._longest or self._largest_input(square) > _MAX_GROWN_ELEMENTS:
                break
            yield square, square | dict.fromkeys(self._open[-1:], 2 * size)
        yield first | one_token, second | one_token
        yield self._all(1), self._all(2)

    def _largest_input(self, sizes: _Sizes) -> int:
        """Its elements, for one item of the batch."""
        return max(map(math.prod, self.fill(self._with_batch(sizes, 1)).values()), default=0)

    def _all(self, size: int) -> _Sizes:
        return dict.fromkeys(self._open, size)

    def _with_batch(self, sizes: _Sizes, batch: int) -> _Sizes:
        return sizes | dict.fromkeys(self._batch, batch)

    def _unused(self) -> list[int]:
        open_shapes = (one for one in self.shapes.values() if str in map(type, one))
        fixed = {size for shape in open_shapes for size in shape}
        spare = range(41, 43 + 2 * len(self._open) + len(fixed) * 2, 2)
        return [size for size in (*_SMALLEST, *spare) if size not in fixed]

    def _batches(self, sizes: _Sizes | None = None) -> tuple[int, int]:
        if self._largest_input(sizes or self._all(1)) >= _HEAVY_ELEMENTS:
            return 2, 1
        return self._unused()[0], self._unused()[1]

    def _distinct(self, batch: int, skip: int) -> _Sizes:
        larger = [size for size in self._unused() if size > batch or not self._batch]
        return dict(zip(self._open, larger[skip:], strict=False))


def _symbols(shapes: Mapping[str, Shape]) -> list[str]:
    found = (size for shape in shapes.values() for size in shape if isinstance(size, str))
    return list(dict.fromkeys(found))


def _parts(symbol: str, known: list[str]) -> list[int | str]:
    """The terms of a size such as `past + 1`, if each is a number or a known symbol."""
    terms = [term.strip() for term in symbol.split("+")]
    if len(terms) == 1 or not all(term.isdecimal() or term in known for term in terms):
        return []
    return [int(term) if term.isdecimal() else term for term in terms]
