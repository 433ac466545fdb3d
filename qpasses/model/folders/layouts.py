"""What the libraries that load a folder expect of its data files.

Optimum and sentence-transformers let onnxruntime find them. transformers.js fetches them itself,
as `model.onnx_data`, `model.onnx_data_1` and so on, as many as config.json says.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from qpasses.base.errors import InvalidModelError
from qpasses.model.destination import data_files, writing
from qpasses.model.folders.folder import Folder
from qpasses.model.folders.sharing import share_data
from qpasses.model.skeleton import Skeleton, Weight
from qpasses.model.stored import read

CONFIG = Path("config.json")
_SECTION, _COUNTS = "transformers.js_config", "use_external_data_format"
_LARGEST_CHUNK = 2**31 - 2**24
"""A browser holds each chunk in one buffer."""


def check_movable(folder: Folder, graphs: Iterable[Path]) -> None:
    """Refuse a genai folder whose configuration points into the data files, by offset."""
    config = folder.path / "genai_config.json"
    text = json.dumps(_json(config))
    for data in sorted(folder.data_of(graphs)):
        if json.dumps(data.name) in text:
            raise InvalidModelError(
                f"{config}: it refers to weights inside {data.name}, which a rewrite would move; "
                "remove its shared_initializers"
            )


def lay_out_chunks(source: Folder, staged: Path, graphs: Collection[Path]) -> dict[Path, bytes]:
    """Share or chunk the graphs' data as it was; give the other files that change with it."""
    config = _json(source.path / CONFIG)
    served = [graph for graph in graphs if _is_served(graph, config)]
    share_data(source, staged, [graph for graph in graphs if graph not in served])
    for graph in served:
        sizes = [file.stat().st_size for file in data_files(source.path / graph)]
        _rechunk(staged / graph, max(sizes) if sizes[1:] else _LARGEST_CHUNK)
    before = {
        g.name: len(data_files(source.path / g)) for g in source.graphs if _is_served(g, config)
    }
    after = before | {graph.name: len(data_files(staged / graph)) for graph in served}
    if before == after:
        return {}
    section = config.setdefault(_SECTION, {})
    overrides = [
        device for device in section.get("device_config", {}).values() if _COUNTS in device
    ]
    for settings in (section, *overrides):
        stated = settings.get(_COUNTS)
        settings[_COUNTS] = (stated if isinstance(stated, dict) else {}) | after
    return {CONFIG: json.dumps(config, indent=2).encode() + b"\n"}


def _is_served(graph: Path, config: dict[str, Any]) -> bool:
    return _SECTION in config or (bool(config) and graph.parent == Path("onnx"))


def _json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}


def _rechunk(path: Path, limit: int) -> None:
    """Move a model's data into chunks of about `limit` bytes at most. No weight is split."""
    stored = read(path)
    skeleton = stored.skeleton()
    chunks = _chunks(skeleton.weights, limit)
    names = [f"{path.name}_data{f'_{number}' if number else ''}" for number in range(len(chunks))]
    if not stored.data_files or {file.name for file in stored.data_files} == set(names):
        return
    with writing(path.name):
        for name, weights in zip(names, chunks, strict=True):
            part = Skeleton(skeleton.proto, weights)
            with path.with_name(f"{name}.new").open("xb") as file:
                part.referring_to(name, part.write_weights(file))
        for old in stored.data_files:
            old.unlink()
        for name in names:
            path.with_name(f"{name}.new").rename(path.with_name(name))
        path.write_bytes(skeleton.proto.SerializeToString())


def _chunks(weights: list[Weight], limit: int) -> list[list[Weight]]:
    chunks: list[list[Weight]] = []
    homes: dict[Hashable, list[Weight]] = {}
    room = 0
    for weight in weights:
        if weight.source not in homes:
            if len(weight) > room:
                chunks.append([])
                room = limit
            homes[weight.source], room = chunks[-1], room - len(weight)
        homes[weight.source].append(weight)
    return chunks
