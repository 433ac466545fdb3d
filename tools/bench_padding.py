"""How much quicker a reranker gets when the padding of its batch is skipped.

The batch has 16 texts of mixed lengths, and is 56% padding. It is timed beside a batch without any
and two batches of one. The models take turns, and a figure is the least time of a run. The first
run exports the model and builds the rivals, which needs torch and transformers.
"""

from __future__ import annotations

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import qpasses
from tools.bench_models import ORIGINAL, Feeds, load, take_turns
from tools.build_corpus import Convert
from tools.building import inputs, quantizers, sources
from tools.corpus import DEFAULT_FOLDER
from tools.tables import table

_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_NAMES = ("input_ids", "attention_mask", "token_type_ids")
_LENGTHS = (128, 21, 64, 37, 92, 28, 55, 46, 110, 18, 73, 41, 33, 60, 25, 70)
_SAMPLES, _SHORT = 64, 16
_RIVALS: dict[str, Convert] = {
    "ort_dynamic": quantizers.dynamic,
    "ort_fused_dynamic": quantizers.fused_bert,
}


def samples_in(folder: Path) -> list[Feeds]:
    """Give texts of the longest length, one to a sample."""
    if not (path := folder / "texts.npz").exists():
        texts = inputs.tokens(_RERANKER, _NAMES, _SAMPLES, max(_LENGTHS))
        stacks: dict[str, Any] = {name: np.stack([x[name] for x in texts]) for name in _NAMES}
        np.savez(path, **stacks)
    stacks = dict(np.load(path))
    return [{name: stacks[name][at] for name in _NAMES} for at in range(_SAMPLES)]


def batches(samples: list[Feeds]) -> Iterator[tuple[str, Feeds]]:
    full = {name: np.concatenate([x[name] for x in samples[: len(_LENGTHS)]]) for name in _NAMES}
    is_real = np.arange(max(_LENGTHS)) < np.array(_LENGTHS)[:, None]
    yield f"{1 - is_real.mean():.0%} padding", {name: full[name] * is_real for name in _NAMES}
    yield "no padding", full
    yield f"one of {max(_LENGTHS)}", samples[0]
    yield f"one of {_SHORT}", {name: array[:, :_SHORT] for name, array in samples[0].items()}


def built(folder: Path, samples: list[Feeds]) -> dict[str, Path]:
    """Make each model that the folder does not have yet."""
    names = ORIGINAL, *_RIVALS, "optimize, padded", "optimize", "quantize, padded", "quantize"
    paths = {name: folder / f"{name.replace(', ', '_')}.onnx" for name in names}
    for name, path in ((name, path) for name, path in paths.items() if not path.exists()):
        command, _, is_padded = name.partition(", ")
        options = {"target": "onnxruntime", "disable": ["pack_tokens"] if is_padded else []}
        if name == ORIGINAL:
            sources.from_torch("AutoModelForSequenceClassification", _RERANKER, path, samples)
        elif name in _RIVALS:
            _RIVALS[name](paths[ORIGINAL], path, samples)
        elif command == "optimize":
            qpasses.optimize(paths[ORIGINAL], **options).save(path)
        else:
            qpasses.quantize(paths[ORIGINAL], inputs=samples, min_snr=20, **options).save(path)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=DEFAULT_FOLDER, metavar="DIR")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=10.0, help="to spend on each batch")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    (folder := arguments.corpus / "padding").mkdir(parents=True, exist_ok=True)
    paths = built(folder, samples := samples_in(folder))
    sessions = {name: load(path, arguments.threads) for name, path in paths.items()}
    rows = []
    for title, feeds in batches(samples):
        seconds = take_turns(sessions, feeds, arguments.seconds)
        rows.append([title, *(f"{1e3 * min(times):.2f}" for times in seconds.values())])
    print(table(["milliseconds", *paths], rows))


if __name__ == "__main__":
    main()
