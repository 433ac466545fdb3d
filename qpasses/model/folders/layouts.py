"""What the libraries that load a folder expect of it.

Optimum and sentence-transformers let onnxruntime find them. transformers.js fetches them itself,
as `model.onnx_data`, `model.onnx_data_1` and so on, as many as config.json says.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress
from copy import deepcopy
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
_DECODERS = ("decoder_model", "decoder_with_past_model", "decoder_model_merged")
"""Optimum exports a decoder both ways, and a program loads the first two or else the third."""
_DTYPE_SUFFIXES = {
    "_fp16": "fp16", "_quantized": "q8", "_int8": "int8", "_uint8": "uint8", "_q4": "q4",
    "_q4f16": "q4f16", "_bnb4": "bnb4",
}  # fmt: skip
"""transformers.js picks a file by its `dtype`. No suffix is fp32, whatever the file holds."""
_CPUS = ("cpu", "wasm")
_DEVICES = {
    "onnxruntime": _CPUS, "onnxruntime-arm": _CPUS, "standard": _CPUS, "qdq": _CPUS,
    "webgpu": ("webgpu",),
}  # fmt: skip
"""What transformers.js calls the devices of a target."""


def is_lfs_pointer(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(64).startswith(b"version https://git-lfs")
    return False


def other_decoders(used: Iterable[Path], unused: Iterable[Path]) -> list[Path]:
    """List the unused graphs that are the same decoder as a used one, exported the other way."""
    forms = {(g.parent, g.stem == _DECODERS[-1]) for g in used if g.stem in _DECODERS}
    decoders = (graph for graph in unused if graph.stem in _DECODERS)
    return [graph for graph in decoders if (graph.parent, graph.stem != _DECODERS[-1]) in forms]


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


def lay_out(
    source: Folder, staged: Path, graphs: Collection[Path], default_for: str | None
) -> dict[Path, bytes]:
    """Share or chunk the graphs' data as it was; give the other files that change with it.

    With `default_for`, a target, transformers.js loads these graphs on its devices unasked.
    """
    config = _json(source.path / CONFIG)
    before, served = deepcopy(config), [graph for graph in graphs if _is_served(graph, config)]
    share_data(source, staged, [graph for graph in graphs if graph not in served])
    _lay_out_chunks(source, staged, served, config)
    for device in _DEVICES.get(default_for or "", ()) if served else ():
        _make_default(served, config.setdefault(_SECTION, {}), device)
    return {} if config == before else {CONFIG: json.dumps(config, indent=2).encode() + b"\n"}


def _make_default(graphs: list[Path], section: dict[str, Any], device: str) -> None:
    """Set the device's `dtype`. Else a browser would load another tool's model_quantized.onnx."""
    own = section.setdefault("device_config", {}).setdefault(device, {})
    dtypes = {}
    for graph in sorted(graphs, reverse=True):  # So the plain name comes last, and wins.
        suffix = next(filter(graph.stem.endswith, _DTYPE_SUFFIXES), "")
        dtypes[graph.stem.removesuffix(suffix)] = _DTYPE_SUFFIXES.get(suffix, "fp32")
    stated = own.get("dtype", section.get("dtype"))
    dtypes = (stated if isinstance(stated, dict) else {}) | dtypes
    own["dtype"] = dtypes if len(set(dtypes.values())) > 1 else next(iter(dtypes.values()))


def _lay_out_chunks(
    source: Folder, staged: Path, served: list[Path], config: dict[str, Any]
) -> None:
    """Chunk the data as it was, and state the counts that change."""
    for graph in served:
        sizes = [file.stat().st_size for file in data_files(source.path / graph)]
        _rechunk(staged / graph, max(sizes) if sizes[1:] else _LARGEST_CHUNK)
    before = {
        g.name: len(data_files(source.path / g)) for g in source.graphs if _is_served(g, config)
    }
    after = before | {graph.name: len(data_files(staged / graph)) for graph in served}
    if before == after:
        return
    section = config.setdefault(_SECTION, {})
    overrides = [
        device for device in section.get("device_config", {}).values() if _COUNTS in device
    ]
    for settings in (section, *overrides):
        stated = settings.get(_COUNTS)
        settings[_COUNTS] = (stated if isinstance(stated, dict) else {}) | after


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
