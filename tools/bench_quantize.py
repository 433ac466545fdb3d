"""Measure `qpasses quantize` against the quickest public recipe of about the same error.

    python -m tools.bench_quantize [JOB ...] [--budgets 20,25,30] [--nncf PYTHON]

`tools.build_rivals` makes the jobs. At each budget the rival is the quickest model of the job, the
float one included, that comes within 1.5 dB of the budget on the test samples, which neither side
has seen. Models run on one thread and take turns; the least time counts.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import onnxruntime

from qpasses.metrics.outputs import Distances
from tools import processes
from tools.build_rivals import read_samples
from tools.corpus import DEFAULT_FOLDER
from tools.tables import table

TOLERANCE_DB = 1.5
_ROUNDS, _LIMIT_SECONDS = 5, 1800
_NNCF = """
import sys
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from tools.build_rivals import by_nncf, read_samples
job = Path(sys.argv[2])
by_nncf(job / "float.onnx", Path("out.onnx"), read_samples(job / "calibration"))
"""


class Point(NamedTuple):
    milliseconds: float
    snr_db: float

    def __str__(self) -> str:
        return f"{self.milliseconds:.1f} ms" + f", {self.snr_db:.1f} dB" * (self.snr_db < 100)


def _session(path: Path) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, settings)


def measure(paths: Mapping[str, Path], job: Path, least_db: float) -> dict[str, Point]:
    """Give the error and time of each model. A rival below `least_db` is left out."""
    samples, sessions, errors = read_samples(job / "test"), {}, {}
    original = _session(job / "float.onnx")
    names = [output.name for output in original.get_outputs()]
    wanted = [dict(zip(names, original.run(names, sample), strict=True)) for sample in samples]
    for label, path in paths.items():
        session, distances = original if label == "float" else _session(path), Distances()
        for sample, reference in zip(samples, wanted if label != "float" else [], strict=False):
            distances.add(reference, dict(zip(names, session.run(names, sample), strict=True)))
        if distances.snr_db >= least_db or path.parent != job:
            sessions[label], errors[label] = session, distances.snr_db
    least = dict.fromkeys(sessions, math.inf)
    for label in [label for label in sessions for _ in range(2)] * _ROUNDS:
        started = time.process_time()
        sessions[label].run(None, samples[0])
        least[label] = min(least[label], time.process_time() - started)
    return {label: Point(1e3 * least[label], errors[label]) for label in sessions}


def _seconds(command: Sequence[object]) -> str:
    cost = processes.measure(command, _LIMIT_SECONDS, watch_memory=False)
    return f"{cost.seconds:.1f} s" if cost.status == 0 else "failed"


def compare(job: Path, budgets: Sequence[float], nncf: str | None) -> list[tuple[list[str], float]]:
    """Give a row for each budget, and how many times quicker than the rival we are in it."""
    rivals = {path.stem: path for path in sorted(job.glob("*.onnx"))}
    with tempfile.TemporaryDirectory() as folder:
        ours = {f"{budget:g} dB": Path(folder, f"{budget:g}.onnx") for budget in budgets}
        command = (
            *processes.QPASSES,
            "quantize",
            job / "float.onnx",
            "--inputs",
            job / "calibration",
        )
        took = [
            _seconds([*command, "--min-snr", budget, path])
            for budget, path in zip(budgets, ours.values(), strict=True)
        ]
        if "failed" in took:
            raise SystemExit(f"qpasses quantize failed on {job}")
        points = measure(rivals | ours, job, min(budgets) - TOLERANCE_DB)
    theirs = _seconds([nncf, "-c", _NNCF, Path(__file__).parents[1], job]) if nncf else "-"
    rows = []
    for budget, label, seconds in zip(budgets, ours, took, strict=True):
        near = [n for n in rivals if n in points and points[n].snr_db >= budget - TOLERANCE_DB]
        rival = min(near, key=points.__getitem__)
        lead = points[rival].milliseconds / points[label].milliseconds
        cells = job.name, label, points[label], rival, points[rival], f"{lead:.2f}x"
        rows.append(([*map(str, cells), str(points["float"]), seconds, theirs], lead))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="default: all that there are")
    parser.add_argument("--corpus", type=Path, default=DEFAULT_FOLDER, metavar="DIR")
    parser.add_argument("--budgets", default="20,25,30", metavar="DB,...")
    parser.add_argument("--nncf", metavar="PYTHON", help="also time NNCF, in this interpreter")
    arguments = parser.parse_args()
    home = arguments.corpus.resolve() / "frontier"
    names = arguments.jobs or sorted(path.parent.name for path in home.glob("*/float.onnx"))
    if not names or not all((home / name / "float.onnx").exists() for name in names):
        parser.error(f"{home} lacks a job; run python -m tools.build_rivals")
    budgets = [float(budget) for budget in arguments.budgets.split(",")]
    processes.compile_sources()
    rows = [row for name in names for row in compare(home / name, budgets, arguments.nncf)]
    header = "model", "budget", "qpasses", "rival", "its result", "lead", "float"
    print(table([*header, "quantize took", "NNCF took"], (cells for cells, _ in rows)))
    print(f"\nGeometric mean of the lead: {geometric_mean(lead for _, lead in rows):.2f}x")


if __name__ == "__main__":
    main()
