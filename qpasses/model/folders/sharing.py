"""Give graphs that shared a data file, such as a decoder's prefill and step, one file again."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir

from qpasses.model.destination import data_files, writing
from qpasses.model.folders.folder import Folder
from qpasses.model.scratch import unused_name
from qpasses.model.skeleton import Skeleton, Weight
from qpasses.model.stored import read


def share_data(source: Folder, staged: Path, graphs: Iterable[Path]) -> None:
    """Join the staged data of graphs that lie side by side, and whose originals shared a file."""
    import networkx as nx  # Late, since every run loads this module.

    reads = nx.Graph(
        (graph, (graph.parent, file))
        for graph in graphs
        for file in data_files(source.path / graph)
    )
    for group in nx.connected_components(reads):
        paths = sorted(staged / graph for graph in group if isinstance(graph, Path))
        if len(paths := list(filter(data_files, paths))) > 1:
            _join(paths)


def _join(paths: list[Path]) -> None:
    """Write each distinct weight of the models once, to the data file of the first."""
    old = [file for path in paths for file in sorted(data_files(path))]
    skeletons = [read(path).skeleton() for path in paths]
    distinct: dict[bytes, ir.TensorProtocol] = {}
    weights = [
        Weight(weight.slot, distinct.setdefault(_digest(weight), weight.data))
        for skeleton in skeletons
        for weight in skeleton.weights
    ]
    joined, new = Skeleton(skeletons[0].proto, weights), old[0].with_name(unused_name("data"))
    with writing(old[0].name):
        with new.open("xb") as file:
            joined.referring_to(old[0].name, joined.write_weights(file))
        for path, skeleton in zip(paths, skeletons, strict=True):
            path.write_bytes(skeleton.proto.SerializeToString())
        for data in old:
            data.unlink()
        new.rename(old[0])


def _digest(weight: Weight) -> bytes:
    return hashlib.sha256(weight.data.tobytes()).digest()
