"""How long qpasses takes and how much memory it needs, as a whole process, beside its peers.

python -m tools.bench_tool [NAME...]                beside the peers
python -m tools.bench_tool --suite commands         every target, verify, inspect, the Python API
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median

from qpasses.rewrite.library import Library
from tools import corpus, peers
from tools.processes import QPASSES, Cost, compile_sources, installed, measure
from tools.tables import table

DEFAULT_MODELS = ("minilm_dyn", "resnet_qdq", "distilbert_qdq", "kokoro_dyn", "piper_dyn")

_OUT = Path("out.onnx")
_REPEATED_BELOW = 4.0
"""Seconds. A longer run is steady enough to take once."""
_CHECKED_ONNXSIM = (
    "import sys, numpy, onnx, onnxsim; _, source, inputs, output = sys.argv; "
    "data = dict(numpy.load(inputs)); shapes = {name: data[name].shape for name in data}; "
    "model, _ = onnxsim.simplify(source, 1, input_data=data, test_input_shapes=shapes); "
    "onnx.save(model, output)"
)
_API = "import sys, qpasses; qpasses.optimize(sys.argv[1]).save(sys.argv[2])"

Commands = Mapping[str, Sequence[object]]
Costs = dict[str, Cost]


def beside_peers(model: corpus.Model) -> Commands:
    source = model.path.resolve()
    checked = [sys.executable, "-c", _CHECKED_ONNXSIM, source, model.inputs_path.resolve(), _OUT]
    return {
        "qpasses": [*QPASSES, "optimize", source, _OUT],
        "qpasses --no-verify": [*QPASSES, "optimize", source, _OUT, "--no-verify"],
        "onnxslim": [installed("onnxslim"), source, _OUT],
        "onnxsim": [installed("onnxsim"), source, _OUT],
        "onnxsim.simplify": peers.command("onnxsim", source, _OUT),
        "onnxsim.simplify, checked": checked,
    }


def our_commands(model: corpus.Model, targets: Sequence[str]) -> Commands:
    source = model.path.resolve()
    return {
        **{
            f"--target {one}": [*QPASSES, "optimize", source, _OUT, "--target", one]
            for one in targets
        },
        "verify, against itself": [*QPASSES, "verify", source, source],
        "inspect": [*QPASSES, "inspect", source],
        "Python API": [sys.executable, "-c", _API, source, _OUT],
        "--help": [*QPASSES, "--help"],
    }


def costs_of(commands: Commands, repeats: int, limit: float) -> Costs:
    """Memory from a first run. Time from further ones, unwatched and interleaved: the median."""
    first = {name: measure(command, limit) for name, command in commands.items()}
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(repeats):
        for name, cost in first.items():
            if cost.status == 0 and cost.seconds < _REPEATED_BELOW:
                times[name].append(measure(commands[name], limit, watch_memory=False).seconds)
    return {
        name: replace(cost, seconds=median(times[name] or [cost.seconds]))
        for name, cost in first.items()
    }


def ratio(costs: Costs, ours: str, others: Sequence[str], figure: str) -> float | None:
    """The best of the others over ours. One that was stopped counts as it stood, in its favour."""
    rivals: list[float] = [getattr(costs[one], figure) for one in others if not costs[one].status]
    if costs[ours].status != 0 or not rivals:
        return None
    return min(rivals) / float(getattr(costs[ours], figure))


def ratio_table(results: Mapping[str, Costs]) -> str:
    commands, unverified = ("onnxslim", "onnxsim"), "qpasses --no-verify"
    comparisons = {
        "time, quicker command / validated": ("qpasses", commands, "seconds"),
        "time, quicker command / unvalidated": (unverified, commands, "seconds"),
        "time, checked simplify / validated": ("qpasses", ["onnxsim.simplify, checked"], "seconds"),
        "time, simplify / unvalidated": (unverified, ["onnxsim.simplify"], "seconds"),
        "memory, leaner command / validated": ("qpasses", commands, "megabytes"),
    }
    rows = []
    for title, comparison in comparisons.items():
        ratios = [ratio(costs, *comparison) for costs in results.values()]
        known = [one for one in ratios if one is not None]
        ratios.append(geometric_mean(known) if known else None)
        rows.append([title, *("-" if one is None else f"{one:.2f}" for one in ratios)])
    return table(["above 1 is in our favour", *results, "geometric mean"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    corpus.add_arguments(parser)
    flag = parser.add_argument
    flag("--suite", choices=["peers", "commands"], default="peers")
    flag("--target", action="append", help="for the commands suite; repeatable (default: all)")
    flag("--repeats", type=int, help="timed runs of a quick command (default: peers 3, else 0)")
    flag("--limit", type=float, default=15, help="seconds after which a run is stopped")
    arguments = parser.parse_args()
    is_peers = arguments.suite == "peers"
    repeats = 3 * is_peers if arguments.repeats is None else arguments.repeats
    targets = arguments.target or [one.name for one in Library.installed().targets]
    compile_sources()
    results = {}
    for model in corpus.models(arguments.names or DEFAULT_MODELS, arguments.corpus):
        commands = beside_peers(model) if is_peers else our_commands(model, targets)
        results[model.name] = costs_of(commands, repeats, arguments.limit)
    rows = [[name, *(costs[name] for costs in results.values())] for name in commands]
    print(table(["seconds (peak MB)", *results], rows))
    if is_peers:
        print(f"\n{ratio_table(results)}")


if __name__ == "__main__":
    main()
