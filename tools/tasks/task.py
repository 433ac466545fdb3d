"""What the applications share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime


class Task(NamedTuple):
    measure: str
    fetch: Callable[[Path], None]
    """Fills a folder with the float models."""
    data: Callable[[], Sequence[Any]]
    """Its first half is recorded, and its second half is the test."""
    run: Callable[[Path, Sequence[Any]], list[Any]]
    """Answers each item with the models in a folder."""
    agreement: Callable[[list[Any], list[Any]], float]
    """Of some answers with those of the float models, from 0 to 1."""


def session(path: Path) -> Any:
    """Load a model on one thread."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, settings)


def call(model: Any, **available: Any) -> dict[str, Any]:
    """Run a session on those of the values that it takes, and give its outputs by name."""
    outputs = model.run(None, {one.name: available[one.name] for one in model.get_inputs()})
    return {one.name: value for one, value in zip(model.get_outputs(), outputs, strict=True)}


def kept(wanted: Sequence[Sequence[Any]], got: Sequence[Sequence[Any]]) -> float:
    """Give one less the error rate in words or characters, by edit distance."""
    return max(1 - sum(map(_edit_distance, wanted, got)) / sum(map(len, wanted)), 0)


def _edit_distance(first: Sequence[Any], second: Sequence[Any]) -> int:
    row = list(range(len(second) + 1))
    for number, mine in enumerate(first, 1):
        above, row = row, [number]
        for at, other in enumerate(second):
            row.append(min(above[at] + (mine != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]
