"""`compare` on an application: each graph of a folder, and a replay of what links them."""

from __future__ import annotations

import filecmp
from pathlib import Path

from qpasses.base.errors import MismatchError, UsageError
from qpasses.base.options import Options
from qpasses.commands.compare import compared
from qpasses.commands.folder_plan import plan_for
from qpasses.commands.folders import is_folder, naming, read_folder
from qpasses.commands.replaying import ReplayJudge, Standard
from qpasses.commands.verify import Verification, read_pair
from qpasses.metrics.measure import Measure
from qpasses.metrics.outputs import Budget
from qpasses.model.folders import layouts
from qpasses.model.stored import ModelSource
from qpasses.report.data import Report
from qpasses.runtime.client import Runtime
from qpasses.runtime.copies import program_of
from qpasses.samples.given import GivenSamples
from qpasses.samples.recording import is_recording
from qpasses.samples.replay import Replay
from qpasses.samples.resolve import resolved, sessions_of

_Pairs = dict[Path, tuple[ModelSource, ModelSource, Options]]


def compared_all(
    reference: ModelSource, candidate: ModelSource, options: Options, runtime: Runtime
) -> Verification:
    """Compare two models or two folders; raise MismatchError if a budget is missed."""
    pairs: _Pairs
    if is_folder(reference) and is_folder(candidate):
        report: Report = {"model": str(reference), "candidate": str(candidate), "graphs": {}}
        pairs, report["remarks"] = _pairs(Path(reference), Path(candidate), options)
        misses = {}
        for key, (first, second, own) in pairs.items():
            try:
                with naming(key, report):
                    result = compared(first, second, resolved(own, first), runtime)
                report["graphs"][key.as_posix()] = result.report
            except MismatchError as miss:  # The other graphs are still worth seeing.
                misses[key] = miss
        if misses:
            raise next(iter(misses.values()))
    elif is_folder(reference) or is_folder(candidate):
        raise UsageError("compare takes two models or two folders, and was given one of each")
    else:
        report = compared(reference, candidate, resolved(options, reference), runtime).report
        pairs = {Path(Path(report["model"]).name): (reference, candidate, options)}
    if any(map(is_recording, options.inputs)):
        _add_replay(report, pairs, options, runtime)
    return Verification(report)


def _pairs(reference: Path, candidate: Path, options: Options) -> tuple[_Pairs, list[str]]:
    """Pair the graphs by their paths. Each that the program may use must have its partner."""
    plan, others = plan_for("compare", read_folder(reference), options), read_folder(candidate)
    missing = [graph for graph in plan.graphs if graph not in others.graphs]
    spare = layouts.other_decoders(others.graphs, missing)
    plan.skip(spare, "is not compared: the candidate has another form of this decoder")
    for graph, own in list(plan.graphs.items()):
        if graph in missing:
            raise UsageError(f"{candidate} has no {graph.as_posix()} to compare with")
        if options.inputs and not own.inputs:
            if not filecmp.cmp(reference / graph, candidate / graph, shallow=False):
                raise UsageError(f"{graph.as_posix()} has no samples: {plan.misfits[graph]}")
            plan.skip([graph], "is not compared: no sample fits it, and its file is the same")
    pairs: _Pairs = {key: (reference / key, candidate / key, o) for key, o in plan.graphs.items()}
    return pairs, plan.remarks


def _add_replay(report: Report, pairs: _Pairs, options: Options, runtime: Runtime) -> None:
    originals, candidates = {}, {}
    for key, pair in pairs.items():
        originals[key], candidates[key], _ = read_pair(*pair)
    programs = {key: program_of(original) for key, original in originals.items()}
    if not (replay := Replay(sessions_of(options.inputs, originals), programs)):
        return
    standards = {}
    for key in replay.graphs:
        if not set(programs[key].outputs) <= set(program_of(candidates[key]).outputs):
            raise UsageError(f"{key}: a replay needs the reference's output names in the candidate")
        own = resolved(pairs[key][2], originals[key])
        samples = GivenSamples(own.inputs, programs[key])
        measure = Measure.fit(programs[key], samples, runtime, own.min_snr is not None)
        standards[key] = Standard(Budget(own.min_snr, own.max_kl), measure)
    replayed = ReplayJudge(replay, originals, standards, runtime).judge(candidates)
    report["replay"] = replayed.to_report()
    misses = {key.as_posix(): miss for key, miss in replayed.misses.items()}
    for name in misses.keys() & report.get("graphs", {}).keys():
        report["graphs"][name]["error"] = misses[name]
    for name, miss in misses.items():
        error = MismatchError(f"the budget is missed: {name}: {miss}")
        error.report = report
        raise error
