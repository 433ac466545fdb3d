"""The user's own samples, checked against the model by name, type and shape."""

from __future__ import annotations

import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qpasses.errors import UsageError
from qpasses.graph.constants import Array
from qpasses.options import StrPath
from qpasses.runtime.messages import Sample
from qpasses.validation.inputs.declared import Declared, spell


def given_sample(
    source: Sample | StrPath, declared: Mapping[str, Declared], optional: Collection[str]
) -> Sample:
    label = "inputs" if isinstance(source, Mapping) else str(source)
    values = source if isinstance(source, Mapping) else _read(source)
    try:
        if unknown := values.keys() - declared.keys():
            expected = ", ".join(map(repr, declared))
            raise ValueError(f"the model has no input {min(unknown)!r}; its inputs are {expected}")
        if missing := [name for name in declared if name not in values and name not in optional]:
            raise ValueError(f"input {missing[0]!r} is missing; it is {declared[missing[0]]}")
        return {
            name: [_checked(one, declared[name]) for one in value]
            if declared[name].is_sequence
            else _checked(value, declared[name])
            for name, value in values.items()
        }
    except ValueError as error:
        raise UsageError(f"{label}: {error}") from error


def check_named_sizes(sample: Sample, declared: Mapping[str, Declared]) -> None:
    """For a sample that does not run. Many models run although sizes of one name disagree."""
    seen: dict[str, tuple[str, int]] = {}
    for name, value in sample.items():
        shape = () if declared[name].is_sequence else value.shape
        for symbol, size in zip(declared[name].shape or (), shape, strict=False):
            if symbol and isinstance(symbol, str):
                other, wanted = seen.setdefault(symbol, (name, size))
                if size != wanted:
                    raise UsageError(
                        f"inputs: dimension {symbol!r} is {wanted} in {other!r} "
                        f"but {size} in {name!r}"
                    )


def _read(path: StrPath) -> Sample:
    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    except (ValueError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path}: not an .npz of arrays; write it with numpy.savez") from error


def _checked(value: Any, declared: Declared) -> Array:
    array, wanted = np.asarray(value), declared.dtype.numpy()
    if array.dtype.kind in "US" and wanted.kind == "O":
        array = array.astype(str).astype(object)
    elif array.dtype.kind == "V" and array.dtype.isbuiltin == 0 and wanted.isbuiltin == 2:
        array = array.view(wanted)  # An .npz holds a type that numpy lacks as plain bytes.
    if array.dtype != wanted:
        raise ValueError(f"input {declared.name!r} is {array.dtype}, but the model takes {wanted}")
    if not declared.admits(array.shape):
        raise ValueError(
            f"input {declared.name!r} has shape {spell(array.shape)}, "
            f"but the model takes {spell(declared.shape or ())}"
        )
    return array
