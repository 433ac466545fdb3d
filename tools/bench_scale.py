"""How time grows with nodes, and how much memory a model of gigabytes takes.

The models are generated in a temporary folder, which needs twice the decoder's size.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx

from tools import large_models
from tools.processes import QPASSES, Cost, compile_sources, installed, measure
from tools.tables import table

_LIMIT = 120.0
_MODES = {"validated": [], "--no-verify": ["--no-verify"]}


def optimize(model: Path, flags: Sequence[str]) -> Cost:
    return measure([*QPASSES, "optimize", model, "out.onnx", *flags], _LIMIT)


def growth_table(folder: Path, shapes: Sequence[str], nodes: int) -> str:
    rows = []
    small, large = folder / "small.onnx", folder / "large.onnx"
    for shape in shapes:
        onnx.save(large_models.SHAPES[shape](nodes // 10), small)
        onnx.save(large_models.SHAPES[shape](nodes), large)
        for mode, flags in _MODES.items():
            costs = optimize(small, flags), optimize(large, flags)
            rows.append(_growth(f"{shape}, {mode}", *costs))
        if shape == "chain":
            commands = ([installed("onnxslim"), model, "out.onnx"] for model in (small, large))
            rows.append(_growth("chain, onnxslim", *(measure(one, _LIMIT) for one in commands)))
    return table(["seconds (peak MB)", f"{nodes // 10:,} nodes", f"{nodes:,}", "ratio"], rows)


def _growth(title: str, small: Cost, large: Cost) -> list[object]:
    finished = small.status == large.status == 0
    return [title, small, large, f"{large.seconds / small.seconds:.1f}" if finished else "-"]


def decoder_table(folder: Path, gigabytes: float, target: str) -> str:
    large_models.write_decoder(model := folder / "decoder.onnx", gigabytes)
    megabytes = sum(path.stat().st_size for path in folder.glob("decoder.*")) / 1e6
    rows = []
    for mode, flags in _MODES.items():
        cost = optimize(model, [*flags, "--target", target])
        rows.append([mode, cost, f"{cost.megabytes / megabytes:.2f}"])
    return table([f"int4 decoder, {megabytes:,.0f} MB", "seconds (peak MB)", "peak / size"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = [*large_models.SHAPES, "decoder"]
    flag = parser.add_argument
    flag("--only", choices=parts, action="append", help="repeatable")
    flag("--nodes", type=int, default=50_000, help="in the larger graph of each shape")
    flag("--gigabytes", type=float, default=3, help="the decoder's size")
    flag("--target", default="generic", help="for the decoder")
    arguments = parser.parse_args()
    chosen = arguments.only or parts
    compile_sources()
    with tempfile.TemporaryDirectory() as folder:
        if shapes := [one for one in chosen if one != "decoder"]:
            print(growth_table(Path(folder), shapes, arguments.nodes), end="\n\n", flush=True)
        if "decoder" in chosen:
            print(decoder_table(Path(folder), arguments.gigabytes, arguments.target))


if __name__ == "__main__":
    main()
