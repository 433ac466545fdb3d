"""Save the part of each model in which a value goes wrong, with inputs that show it."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from qpasses.runtime import tensors
from qpasses.runtime.executor import self_contained
from qpasses.runtime.program import Node, Program
from qpasses.validation.alignment.pairs import Alignment, Piece
from qpasses.validation.alignment.trace import Trace


def save_region(
    alignment: Alignment, piece: Piece, trace: Trace, sample: int, folder: Path
) -> None:
    """Write original.onnx, candidate.onnx and inputs.npz, which `verify` takes as they are."""
    original, region, origin = trace.program, alignment.region(piece), piece.match.name
    matches = {name: alignment.matches[name] for name in piece.inputs}
    leaves = original.leaves(region) if region else [origin][: origin not in original.static]
    theirs = trace.get([origin, *leaves, *(match.name for match in matches.values())])
    feeds = {name: theirs[name][sample] for name in leaves}
    feeds |= {
        name: match.transformed(theirs[match.name])[sample] for name, match in matches.items()
    }
    result = onnx.ValueInfoProto(name=origin, type=tensors.type_of([theirs[origin][sample]], True))
    onnx.save(_model(original, region, feeds, origin, result), folder / "original.onnx")
    candidate = _model(alignment.sides.candidate, piece.nodes, feeds, piece.value, result)
    onnx.save(candidate, folder / "candidate.onnx")
    _save_arrays(feeds, folder / "inputs.npz")


def _model(
    program: Program,
    nodes: Sequence[Node],
    feeds: dict[str, Any],
    result: str,
    output: onnx.ValueInfoProto,
) -> onnx.ModelProto:
    """Both models get every input, so that they have one interface."""
    types = {name: tensors.type_of([value], shaped=True) for name, value in feeds.items()}
    own = {name: types[name] for name in (*program.leaves(nodes), result) if name in types}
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
