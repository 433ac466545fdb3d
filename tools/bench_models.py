"""How much faster `--target onnxruntime` makes each quantized model, beside the alternatives.

Every variant of a model is loaded with onnxruntime's default options, and they take turns so that
all meet the same machine. A figure is the median over turns of the original's time over the
variant's.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import onnxruntime

import qpasses
from qpasses.metrics.outputs import Distances
from qpasses_rules.targets.onnxruntime.analysis.layers import INTEGER_KERNELS
from tools import corpus
from tools.chart import chart
from tools.peers import PEERS, output_of
from tools.tables import table

Feeds = dict[str, Any]

OURS, ORIGINAL, FLOAT = "qpasses", "original", "float"
_FLOAT_SUFFIXES = ("_f32", "_dynamo")
_SHORT_TEXT = 16
_LARGE_BATCH = 2
_MIN_TURNS = 3


@dataclass(frozen=True)
class Row:
    model: str
    size: str
    threads: int
    seconds: dict[str, list[float]]
    """Each variant's time in each turn."""
    integer_share: float
    snr_db: dict[str, float]
    """Of each variant against the float model, on the stored input."""

    def speedup(self, variant: str) -> float | None:
        if variant not in self.seconds:
            return None
        turns = zip(self.seconds[ORIGINAL], self.seconds[variant], strict=True)
        return median(before / after for before, after in turns)


def load(path: Path, threads: int, profile: Path | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # An idle session's threads would otherwise spin on the cores that the next one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def variants(model: corpus.Model, optimized: Path, peers: Sequence[str]) -> dict[str, Path]:
    found: dict[str, Path | None] = {ORIGINAL: model.path, OURS: optimized}
    family = model.name.removesuffix("_sym").rpartition("_")[0]
    found[FLOAT] = model.path.with_stem(f"{family}_f32")
    found |= {peer: output_of(peer, model.path) for peer in peers}
    return {name: path for name, path in found.items() if path and path.exists()}


def sized_inputs(model: corpus.Model) -> dict[str, Feeds]:
    """The stored inputs, beside a shorter text or a larger batch where the model allows one."""
    stored = model.inputs()
    if "input_ids" in stored and all(array.dtype.kind == "i" for array in stored.values()):
        short = {name: array[:, :_SHORT_TEXT] for name, array in stored.items()}
        return {"small": short, "large": stored}
    if len(stored) == 1:
        batch = {name: np.repeat(array, _LARGE_BATCH, axis=0) for name, array in stored.items()}
        return {"small": stored, "large": batch}
    return {"small": stored}


def warmed_up(paths: Mapping[str, Path], threads: int, feeds: Feeds) -> dict[str, Any]:
    """Sessions that have run once. A peer's result may not load or run, and is then left out."""
    sessions = {}
    for name, path in paths.items():
        with suppress(Exception) if name in PEERS else nullcontext():
            session = load(path, threads)
            session.run(None, feeds)
            sessions[name] = session
    return sessions


def take_turns(sessions: Mapping[str, Any], feeds: Feeds, budget: float) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in sessions}
    order, end = list(sessions), time.perf_counter() + budget
    while time.perf_counter() < end or len(seconds[ORIGINAL]) < _MIN_TURNS:
        for name in order:
            start = time.perf_counter()
            sessions[name].run(None, feeds)
            seconds[name].append(time.perf_counter() - start)
        order.append(order.pop(0))
    return seconds


def time_by_operator(path: Path, feeds: Feeds, scratch: Path) -> Counter[str]:
    """Microseconds on one thread, taking each node at its quickest."""
    session = load(path, 1, profile=scratch / "profile")
    for _ in range(_MIN_TURNS):
        session.run(None, feeds)
    runs: dict[tuple[str, str], list[int]] = defaultdict(list)
    for event in json.loads(Path(session.end_profiling()).read_text(encoding="utf-8")):
        if event["name"].endswith("_kernel_time"):
            runs[event["args"]["op_name"], event["name"]].append(event["dur"])
    totals: Counter[str] = Counter()
    for (op_type, _node), durations in runs.items():
        totals[op_type] += min(durations) * (len(durations) // _MIN_TURNS)
    return totals


def errors(paths: Mapping[str, Path], feeds: Feeds) -> dict[str, float]:
    if FLOAT not in paths:
        return {}
    outputs = {name: load(paths[name], 1).run(None, feeds) for name in (FLOAT, ORIGINAL, OURS)}
    found = {name: Distances() for name in (ORIGINAL, OURS)}
    for name, distances in found.items():
        distances.add(*({str(k): y for k, y in enumerate(outputs[one])} for one in (FLOAT, name)))
    return {name: distances.snr_db for name, distances in found.items()}


def measure(model: corpus.Model, arguments: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    optimized = scratch / "optimized.onnx"
    qpasses.optimize(model.path, target="onnxruntime", verify=arguments.verify).save(optimized)
    paths = variants(model, optimized, arguments.peers)
    inputs = {size: feeds for size, feeds in sized_inputs(model).items() if size in arguments.sizes}
    shares, snr_db = {}, errors(paths, model.inputs())
    for size, feeds in inputs.items():
        totals = time_by_operator(optimized, feeds, scratch)
        shares[size] = sum(totals[kernel] for kernel in INTEGER_KERNELS) / totals.total()
        print(model.name, size, dict(totals.most_common(10)), file=sys.stderr)
    for threads in arguments.threads:
        for size, feeds in inputs.items():
            seconds = take_turns(warmed_up(paths, threads, feeds), feeds, arguments.seconds)
            yield Row(model.name, size, threads, seconds, shares[size], snr_db)


def report(rows: Sequence[Row], compared: Sequence[str]) -> str:
    """Give a line for each model, with the geometric mean over its settings."""
    header = ["model", "original (ms)", "SNR (dB)", *compared, "in integer kernels"]
    lines = [
        [
            name,
            f"{median(own[0].seconds[ORIGINAL]) * 1e3:.1f}",
            " → ".join(f"{snr_db:.1f}" for snr_db in own[0].snr_db.values()) or "-",
            *(_cell(own, variant) for variant in compared),
            f"{own[0].integer_share:.0%}",
        ]
        for name, own in _by_model(rows).items()
    ]
    means = ["geometric mean", "", "", *(_cell(rows, variant) for variant in compared), ""]
    return table(header, [*lines, means])


def _by_model(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {name: list(group) for name, group in groupby(rows, lambda row: row.model)}


def mean_speedup(rows: Sequence[Row], variant: str) -> float | None:
    speedups = [speedup for row in rows if (speedup := row.speedup(variant))]
    return geometric_mean(speedups) if speedups else None


def _cell(rows: Sequence[Row], variant: str) -> str:
    speedup = mean_speedup(rows, variant)
    return f"{speedup:.2f}x" if speedup else "-"


def _bars(rows: Sequence[Row], peers: Sequence[str]) -> dict[str, tuple[float, float]]:
    """For each model, our mean speed-up and the best peer's."""
    bars = {}
    for name, own in _by_model(rows).items():
        ours, *theirs = (mean_speedup(own, variant) or 0 for variant in (OURS, *peers))
        bars[name] = ours, max(theirs, default=0)
    return bars


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    corpus.add_arguments(parser)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="none if empty")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--sizes", nargs="+", default=["small", "large"])
    parser.add_argument("--seconds", type=float, default=2.0, help="to spend on each row")
    parser.add_argument("--no-verify", dest="verify", action="store_false")
    parser.add_argument("--json", type=Path, help="also write every timing here")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the means")
    arguments = parser.parse_args()
    rows: list[Row] = []
    for model in corpus.models(arguments.names, arguments.corpus):
        if arguments.names or not model.name.endswith(_FLOAT_SUFFIXES):
            with tempfile.TemporaryDirectory() as scratch:
                rows += measure(model, arguments, Path(scratch))
    print(report(rows, [OURS, FLOAT, *arguments.peers]))
    if arguments.chart:
        arguments.chart.write_text(chart(_bars(rows, arguments.peers)), encoding="utf-8")
    if arguments.json:
        arguments.json.write_text(json.dumps([vars(row) for row in rows]), encoding="utf-8")


if __name__ == "__main__":
    main()
