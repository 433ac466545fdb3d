"""The user's own samples, as people save them, fitted to the model's inputs."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any, overload

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from qpasses.errors import UsageError
from qpasses.execution.program import Program
from qpasses.graph.constants import Array
from qpasses.runtime.messages import Sample
from qpasses.samples.completion import completed
from qpasses.samples.declared import Declared, declared_inputs, spell

_UNNAMED = "arr_"
"""numpy.savez calls its unnamed arrays this, and a number."""


class GivenSamples(Sequence[Sample]):
    """Each sample is read, fitted and completed when it is asked for, so none stays in memory."""

    def __init__(self, sources: Iterable[Any], program: Program) -> None:
        """A source is a dict of arrays, one array, an .npz, an .npy, or a folder."""
        self._program, self._declared = program, declared_inputs(program)
        self._sources = [one for source in sources for one in _expanded(source)]

    def __len__(self) -> int:
        return len(self._sources)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> GivenSamples: ...
    def __getitem__(self, index: int | slice) -> Sample | GivenSamples:
        if isinstance(index, slice):
            return GivenSamples(self._sources[index], self._program)
        source = self._sources[index]
        try:
            values = self._by_input(_read(source))
            fitted = {name: _fitted(value, self._declared[name]) for name, value in values.items()}
            return completed(fitted, self._program)
        except ValueError as error:
            label = source.path if isinstance(source, _Saved) else "inputs"
            raise UsageError(f"{label}: {error}") from error

    def _by_input(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Drop other keys, such as labels. Unnamed arrays go to the inputs in their order."""
        if named := {name: values[name] for name in self._declared if name in values}:
            # Beside a full sample such a key is harmless. Otherwise it may be a misspelt input.
            if (others := values.keys() - named.keys()) and len(named) < len(self._declared):
                _check_spelling(others, self._declared.keys() - named.keys())
            return named
        required = [name for name in self._declared if name not in self._program.defaults]
        unnamed = [f"{_UNNAMED}{number}" for number in range(len(values))]
        if values.keys() == set(unnamed) and len(unnamed) <= len(required):
            return dict(zip(required, (values[key] for key in unnamed), strict=False))
        expected = ", ".join(map(repr, self._declared))
        raise ValueError(f"the model has no input {min(values)!r}; its inputs are {expected}")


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


@dataclass(frozen=True)
class _Saved:
    """One sample on disk: a file, or a folder of ONNX's test data."""

    path: Path


def _expanded(source: Any) -> Iterator[Any]:
    if not isinstance(source, str | PathLike):
        yield source
    elif not (path := Path(source)).is_dir() or any(path.glob("input_*.pb")):
        yield _Saved(path)
    else:
        sets = (one.parent for one in path.glob("*/input_0.pb"))
        files = (one for one in path.iterdir() if one.suffix.lower() in (".npz", ".npy"))
        if not (found := sorted(one for one in (*files, *sets) if not one.name.startswith("."))):
            raise UsageError(f"{path}: the folder has no .npz, .npy or test_data_set in it")
        yield from map(_Saved, found)


def _read(source: Any) -> Mapping[str, Any]:
    if not isinstance(source, _Saved):
        return source if hasattr(source, "keys") else {f"{_UNNAMED}0": source}
    try:
        if source.path.is_dir():
            return dict(_test_data(source.path))
        with source.path.open("rb") as file:
            loaded = np.load(file)
            return {f"{_UNNAMED}0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise ValueError(error.strerror or error) from error
    except (ValueError, EOFError, zipfile.BadZipFile, DecodeError) as error:
        raise ValueError(
            "not an .npz or .npy of plain arrays; write it with numpy.savez"
        ) from error


def _test_data(folder: Path) -> Iterator[tuple[str, Array]]:
    for path in folder.glob("input_*.pb"):
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        name = tensor.name or _UNNAMED + path.stem.removeprefix("input_")
        if onnx.external_data_helper.uses_external_data(tensor):
            raise ValueError(f"{path.name} holds no data of its own")
        yield name, onnx.numpy_helper.to_array(tensor)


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
    array = _converted(np.asarray(value), declared)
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
