"""The models that benchmarks run on: a folder of NAME.onnx, each with inputs in NAME.npz."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

DEFAULT_FOLDER = Path(os.environ.get("QPASSES_CORPUS", Path.home() / ".cache" / "qpasses-corpus"))


@dataclass(frozen=True)
class Model:
    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def inputs_path(self) -> Path:
        return self.path.with_suffix(".npz")

    def inputs(self) -> dict[str, Any]:
        return dict(np.load(self.inputs_path))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="models to use")
    parser.add_argument("--corpus", type=Path, action="append", metavar="DIR", help="repeatable")


def models(names: Sequence[str] = (), folders: Sequence[Path] | None = None) -> list[Model]:
    """Give the named models, or all that the folders hold."""
    folders = folders or [DEFAULT_FOLDER]
    found = {path.stem: Model(path) for folder in folders for path in sorted(folder.glob("*.onnx"))}
    if missing := [name for name in names if name not in found]:
        raise SystemExit(
            f"not in the corpus: {', '.join(missing)}; run python -m tools.build_corpus"
        )
    return [found[name] for name in names or found]
