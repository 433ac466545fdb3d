"""The user's own samples, fitted to the model's inputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from difflib import get_close_matches
from typing import Any, NamedTuple, overload

import numpy as np

from qpasses.base.arrays import Array
from qpasses.base.errors import UsageError
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Program
from qpasses.samples.completion import completed
from qpasses.samples.declared import Declared, declared_inputs, spell
from qpasses.samples.sources import UNNAMED, Source, sources_in

_ENOUGH_FILES = 8
"""With fewer, a batch is taken for a stack of samples, by a command that needs many."""
_MOST_PARTS = 256
"""A batch with more rows, as of a table, is cut into this many."""
_LARGEST_BATCH = 1 << 24
"""Elements. A larger batch is a stack for every command."""


class _Entry(NamedTuple):
    source: Source
    keys: dict[str, str]
    """For each input that the source has, its key there."""
    rows: int | slice | None
    """The part of a stack."""


class GivenSamples(Sequence[Sample]):
    """Each sample is read, fitted and completed when it is asked for, so none stays in memory."""

    def __init__(self, inputs: Iterable[Any], program: Program, needs_many: bool = False) -> None:
        self._program, self._declared = program, declared_inputs(program)
        sources = [source for pair in enumerate(inputs) for source in sources_in(*pair[::-1])]
        splits = needs_many and len(sources) < _ENOUGH_FILES
        self._entries: list[_Entry] = []
        for source in sources:
            with _blaming(source.label):
                keys = self._keys(source.values)
            self._entries += (_Entry(source, keys, at) for at in self._parts(source, keys, splits))

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> GivenSamples: ...
    def __getitem__(self, index: int | slice) -> Sample | GivenSamples:
        if isinstance(index, slice):
            some = copy(self)
            some._entries = self._entries[index]
            return some
        source, keys, rows = self._entries[index]
        with _blaming(self.label(index)):
            values = {name: source.values[key] for name, key in keys.items()}
            for name in self._stacked(source, keys) if rows is not None else ():
                values[name] = values[name][rows]
            fitted = {name: _fitted(value, self._declared[name]) for name, value in values.items()}
            return completed(fitted, self._program)

    def label(self, index: int) -> str:
        """Name a sample in a message: its file, and its place in a stack."""
        source, _, rows = self._entries[index]
        return source.label + ("" if rows is None else f"[{getattr(rows, 'start', rows)}]")

    def _keys(self, values: Mapping[str, Any]) -> dict[str, str]:
        """Leave out other keys, such as labels. Unnamed arrays go to the inputs in their order."""
        if named := {name: name for name in self._declared if name in values}:
            # Beside a full sample such a key is harmless. Otherwise it may be a misspelt input.
            if (others := set(values) - set(named)) and len(named) < len(self._declared):
                _check_spelling(others, self._declared.keys() - named.keys())
            return named
        required = [name for name in self._declared if name not in self._program.defaults]
        unnamed = [f"{UNNAMED}{number}" for number in range(len(values))]
        if set(values) == set(unnamed) and len(unnamed) <= len(required) + 1:  # One may be a label.
            return dict(zip(required, unnamed, strict=False))
        expected = ", ".join(map(repr, self._declared))
        raise ValueError(f"the model has no input {min(values)!r}; its inputs are {expected}")

    def _stacked(self, source: Source, keys: Mapping[str, str]) -> dict[str, tuple[int, ...]]:
        """Give the shapes of the inputs that a stack would have a row of for each sample."""
        shapes = {name: source.shape(key) for name, key in keys.items()}
        count = max((shape[0] for shape in shapes.values() if len(shape) > 1), default=0)
        return {
            name: shape
            for name, shape in shapes.items()
            if shape[:1] == (count,) and not self._declared[name].is_sequence
        }

    def _parts(
        self, source: Source, keys: Mapping[str, str], splits: bool
    ) -> Sequence[int | slice | None]:
        """Cut a stack into its samples. Anything else is one sample."""
        pairs = [(self._declared[name], s) for name, s in self._stacked(source, keys).items()]
        if source.is_one or not pairs or any(declared.shape is None for declared, _ in pairs):
            return [None]
        count = pairs[0][1][0]
        if all(declared.admits(shape[1:]) for declared, shape in pairs):
            return range(count)
        if count < 2 or not all(declared.admits((1, *shape[1:])) for declared, shape in pairs):
            return [None]
        if not all(declared.admits(shape) for declared, shape in pairs):
            return [slice(row, row + 1) for row in range(count)]
        if not splits and all(math.prod(shape) <= _LARGEST_BATCH for _, shape in pairs):
            return [None]
        step = -(-count // _MOST_PARTS)
        return [slice(row, row + step) for row in range(0, count, step)]


@contextmanager
def _blaming(label: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UsageError(f"{label}: {error}") from error


def check_named_sizes(sample: Sample, declared: Mapping[str, Declared]) -> None:
    """Explain a sample that does not run. Many models run although sizes of one name disagree."""
    seen: dict[str, tuple[str, int]] = {}
    for name, value in sample.items():
        shape = value.shape if isinstance(value, np.ndarray) else ()
        for symbol, size in zip(declared[name].shape or (), shape, strict=False):
            if symbol and isinstance(symbol, str):
                other, wanted = seen.setdefault(symbol, (name, size))
                if size != wanted:
                    raise UsageError(
                        f"inputs: dimension {symbol!r} is {wanted} in {other!r} "
                        f"but {size} in {name!r}"
                    )


def _check_spelling(others: Iterable[str], missing: Iterable[str]) -> None:
    for key in sorted(others):
        if nearest := get_close_matches(key, list(missing), n=1, cutoff=0.8):
            raise ValueError(f"the model has no input {key!r}; did you mean {nearest[0]!r}?")


def _fitted(value: Any, declared: Declared) -> Any:
    if declared.key_type is not None:
        if not isinstance(value, Mapping):
            raise ValueError(f"input {declared.name!r} is a map, which only a Python dict can give")
        return dict(value)
    if declared.is_sequence:
        return [_tensor(one, declared) for one in value]
    return _tensor(value, declared)


def _tensor(value: Any, declared: Declared) -> Array:
    array = np.array(value) if isinstance(value, np.memmap) else np.asarray(value)
    array = _converted(array, declared)
    for shaped in (array, array[None]):  # The batch axis is often left off.
        if declared.admits(shaped.shape):
            return shaped
    raise ValueError(
        f"input {declared.name!r} has shape {spell(array.shape)}, "
        f"but the model takes {spell(declared.shape or ())}"
    )


def _converted(array: Array, declared: Declared) -> Array:
    """Give the array the input's type, if no more is lost than the last digits of a float."""
    wanted = declared.dtype.numpy()
    if array.dtype == wanted:
        return array
    if array.dtype.kind in "US" and wanted.kind == "O":
        return array.astype(str).astype(object)
    if array.dtype.kind == "V" and array.dtype.isbuiltin == 0 and wanted.isbuiltin == 2:
        return array.view(wanted)  # An .npz holds a type that numpy lacks as plain bytes.
    # Bytes for floats are most likely an image that has not been scaled.
    is_image = array.dtype == np.uint8 and wanted.kind == "f"
    if array.dtype.kind in "biuf" and wanted.kind in "biuf" and not is_image:
        with np.errstate(all="ignore"):
            converted = array.astype(wanted)
        if array.dtype.kind == wanted.kind == "f":
            if np.array_equal(np.isfinite(array), np.isfinite(converted)):
                return converted
        elif np.array_equal(array, converted):
            return converted
    raise ValueError(f"input {declared.name!r} is {array.dtype}, but the model takes {wanted}")
