"""Measure `qpasses quantize` against the quickest public recipe of about the same error.

    python -m tools.bench_quantize [JOB ...] [--budgets 20,25,30] [--threads N] [--cpu NAME]

`tools.build_rivals` makes the jobs. Every rival, and the float model, runs on each runtime; ours
is quantized for that runtime's target. At each budget the rival is the quickest on any runtime
that comes within 1.5 dB of it there on the test samples, which neither side has seen. Models take
turns, and the least time counts.

Our results stay in JOB/qpasses, so the table can be timed again; `--fresh` makes them anew.
"""

import argparse
import math
import os
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple, TypeAlias

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

import onnxruntime

from qpasses.metrics.outputs import Distances
from tools import processes
from tools.build_rivals import note_seconds, read_samples, read_seconds
from tools.corpus import DEFAULT_FOLDER
from tools.tables import table

TOLERANCE_DB = 1.5
_ROUNDS, _LIMIT_SECONDS = 5, 1800
_PAUSE_SECONDS = 0.05
"""Idle threads spin for a while after a run, and would take a core from the next model."""

Run: TypeAlias = Callable[[Mapping[str, Any]], Sequence[Any]]


class Point(NamedTuple):
    milliseconds: float
    snr_db: float
    path: Path
    runtime: str

    def __str__(self) -> str:
        return f"{self.milliseconds:.3g} ms" + f", {self.snr_db:.1f} dB" * (self.snr_db < 90)


def _on_onnxruntime(path: Path, threads: int) -> Run:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(path, settings)
    return lambda sample: session.run(None, sample)


def _on_openvino(path: Path, threads: int) -> Run:
    import openvino

    # Pinning would hold onnxruntime's calling thread to one core too.
    settings = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    settings |= {"ENABLE_HYPER_THREADING": True}  # Or it may take fewer threads than it is given.
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda sample: request.infer(dict(sample), share_inputs=False).to_tuple()


RUNTIMES = {"onnxruntime": _on_onnxruntime, "openvino": _on_openvino}


def measure(job: Path, least_db: Mapping[tuple[Path, str], float], threads: int) -> list[Point]:
    """Give the error and time of each model on its runtime, if it runs and reaches its least."""
    samples, original = read_samples(job / "test"), _on_onnxruntime(job / "float.onnx", threads)
    wanted = [_numbered(original(sample)) for sample in samples]
    runs, errors = {}, {}
    for (path, runtime), least in least_db.items():
        distances = Distances()
        try:
            run = RUNTIMES[runtime](path, threads)
            for sample, reference in zip(samples, wanted, strict=True):
                distances.add(reference, _numbered(run(sample)))
                if distances.snr_db < least - 20:  # No later sample will make up for that.
                    break
        except Exception:  # A rival may have operators that only one runtime knows.
            if path.parent != job:
                raise
            continue
        if distances.snr_db >= least:
            runs[path, runtime], errors[path, runtime] = run, distances.snr_db
    seconds = dict.fromkeys(runs, math.inf)
    for key in [*runs] * _ROUNDS:
        time.sleep(_PAUSE_SECONDS * (threads > 1))
        for _ in range(3):
            started = time.perf_counter()
            runs[key](samples[0])
            seconds[key] = min(seconds[key], time.perf_counter() - started)
    return [Point(1e3 * seconds[key], errors[key], *key) for key in runs]


def _numbered(outputs: Sequence[Any]) -> dict[str, Any]:
    return {str(number): output for number, output in enumerate(outputs)}


def quantized(job: Path, target: str, budget: float, arguments: argparse.Namespace) -> Path:
    """Give our result for these settings, which is made unless an earlier run left it."""
    stem = f"{target}_{budget:g}dB_{arguments.cpu or 'x86'}_{arguments.threads}"
    if (path := job / "qpasses" / f"{stem}.onnx").exists() and not arguments.fresh:
        return path
    path.parent.mkdir(exist_ok=True)
    command = [*processes.QPASSES, "quantize", job / "float.onnx", path, "--target", target]
    command += ["--inputs", job / "calibration", "--min-snr", budget]
    command += ["--threads", arguments.threads, *["--cpu", arguments.cpu] * bool(arguments.cpu)]
    cost = processes.measure(command, _LIMIT_SECONDS, watch_memory=False)
    if cost.status != 0:
        raise SystemExit(f"this failed: {' '.join(map(str, command))}")
    note_seconds(path, cost.seconds)
    return path


def compare(job: Path, arguments: argparse.Namespace) -> list[tuple[list[object], float, float]]:
    """Give a row for each budget, the budget, and how many times quicker than the rival we are."""
    budgets, runtimes = arguments.budgets, arguments.runtimes
    ours = {(db, on): quantized(job, on, db, arguments) for db in budgets for on in runtimes}
    entries = {(path, on): -math.inf for (_, on), path in ours.items()}
    for path in sorted(job.glob("*.onnx")):
        entries |= {(path, on): min(budgets) - TOLERANCE_DB for on in runtimes}
    points = {(p.path, p.runtime): p for p in measure(job, entries, arguments.threads)}
    seconds = read_seconds(job) | read_seconds(job / "qpasses")
    rows: list[tuple[list[object], float, float]] = []
    for budget in budgets:
        near = [point for point in points.values() if point.snr_db >= budget - TOLERANCE_DB]
        rival = min(point for point in near if point.path.parent == job)
        own = [points[ours[budget, on], on] for on in runtimes]
        # If ours miss on the test samples, as a rival must not, the float model stands for them.
        fallback = min(point for point in near if point.path == job / "float.onnx")
        quickest = min((point for point in own if point in near), default=fallback)
        lead = rival.milliseconds / quickest.milliseconds
        floats = [points.get((job / "float.onnx", on), "-") for on in runtimes]
        named = f"{rival.path.stem} on {rival.runtime}"
        took = [seconds.get(stem) for stem in (*(p.path.stem for p in own), "nncf")]
        cells = [job.name, f"{budget:g} dB", *floats, *own, named, rival, f"{lead:.2f}x"]
        rows.append(([*cells, *(f"{s:.0f} s" if s else "-" for s in took)], budget, lead))
    return rows


def processor() -> str:
    """Name the CPU, and say whether it has VNNI, where the system tells."""
    with suppress(OSError):
        facts = Path("/proc/cpuinfo").read_text()
        if name := re.search(r"model name\s*: (.*)", facts):
            return f"{name[1]}, {'with' if 'vnni' in facts else 'without'} VNNI"
    return platform.processor() or platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="default: all that there are")
    parser.add_argument("--corpus", type=Path, default=DEFAULT_FOLDER, metavar="DIR")
    parser.add_argument("--budgets", default="20,25,30", metavar="DB,...")
    parser.add_argument("--runtime", action="append", choices=RUNTIMES, help="default: both")
    parser.add_argument("--threads", type=int, default=1, metavar="N")
    parser.add_argument("--cpu", metavar="NAME", help="passed on to quantize")
    parser.add_argument("--fresh", action="store_true", help="quantize again")
    arguments = parser.parse_args()
    arguments.budgets = [float(budget) for budget in arguments.budgets.split(",")]
    arguments.runtimes = runtimes = arguments.runtime or [*RUNTIMES]
    home = arguments.corpus.resolve() / "frontier"
    names = arguments.jobs or sorted(path.parent.name for path in home.glob("*/float.onnx"))
    if not names or not all((home / name / "float.onnx").exists() for name in names):
        parser.error(f"{home} lacks a job; run python -m tools.build_rivals")
    processes.compile_sources()
    rows = [row for name in names for row in compare(home / name, arguments)]
    limit = "".join(f", limited to {isa}" for isa in [os.environ.get("ONEDNN_MAX_CPU_ISA")] if isa)
    print(f"{processor()}{limit}; threads: {arguments.threads}; --cpu: {arguments.cpu or 'none'}\n")
    header = ["model", "budget", *(f"{who}, {on}" for who in ("float", "ours") for on in runtimes)]
    header += ["rival", "its result", "lead", *(f"quantize for {on}" for on in runtimes), "NNCF"]
    print(table(header, (cells for cells, _, _ in rows)), end="\n\n")
    for budget in arguments.budgets:
        mean = geometric_mean(lead for _, own, lead in rows if own == budget)
        print(f"Geometric mean of the lead at {budget:g} dB: {mean:.2f}x")
    print(f"Geometric mean of the lead: {geometric_mean(lead for *_, lead in rows):.2f}x")


if __name__ == "__main__":
    main()
