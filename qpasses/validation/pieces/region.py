"""Save the part of each model in which a value goes wrong, with inputs that show it."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from qpasses.execution import tensors
from qpasses.execution.executor import Values, self_contained
from qpasses.execution.program import Node, Program
from qpasses.validation import bounds
from qpasses.validation.pieces.alignment import Alignment


def save_region(
    alignment: Alignment, name: str, origin: str, actual: list[Any] | None, folder: Path
) -> None:
    """Write original.onnx, candidate.onnx and inputs.npz, which `verify` takes as they are."""
    piece = alignment.piece([name])
    region = alignment.reference.region(origin, alignment.origins(piece))
    ours, theirs = alignment.fetch(
        alignment.candidate.leaves(piece), [origin, *alignment.original.leaves(region)]
    )
    expected = theirs.pop(origin)
    worst = int(
        np.argmax(
            [bounds.distance([a], [b]) for a, b in zip(expected, actual or expected, strict=True)]
        )
    )
    feeds = _sample(theirs | ours, worst)
    output = onnx.ValueInfoProto(name=origin, type=tensors.type_of([expected[worst]], shaped=True))
    onnx.save(_model(alignment.original, region, feeds, origin, output), folder / "original.onnx")
    onnx.save(_model(alignment.candidate, piece, feeds, name, output), folder / "candidate.onnx")
    _save_arrays(feeds, folder / "inputs.npz")


def _sample(values: Values, at: int) -> dict[str, Any]:
    return {name: arrays[at] for name, arrays in values.items()}


def _model(
    program: Program,
    nodes: Sequence[Node],
    feeds: dict[str, Any],
    result: str,
    output: onnx.ValueInfoProto,
) -> onnx.ModelProto:
    """Both models get every input, so that they have one interface."""
    types = {name: tensors.type_of([value], shaped=True) for name, value in feeds.items()}
    own = {name: types[name] for name in program.leaves(nodes)}
    model = self_contained(program.piece(nodes, own, [result]), program)
    graph = model.graph
    taken = {one.name for one in graph.initializer}.union(*(node.output for node in graph.node))
    del graph.input[:], graph.output[:]
    for name in (name for name in types if name not in taken):
        graph.input.add(name=name, type=types[name])
    if result != output.name:
        graph.node.append(onnx.helper.make_node("Identity", [result], [output.name]))
    graph.output.append(output)
    return model


def _save_arrays(arrays: dict[str, Any], path: Path) -> None:
    """As numpy.savez does, which would take an input named `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in arrays.items():
            if isinstance(value, np.ndarray):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, _storable(value), allow_pickle=False)


def _storable(array: Any) -> Any:
    if array.dtype.kind == "O":
        return array.astype(str)
    return array.view(f"V{array.itemsize}") if array.dtype.isbuiltin == 2 else array
