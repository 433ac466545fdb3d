"""Run `optimize` or `quantize` on one model, or on each graph of a folder."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeGuard

from qpasses.base import progress
from qpasses.base.errors import InvalidModelError, OutputError, QpassesError, UsageError
from qpasses.base.options import StrPath
from qpasses.commands.folder_plan import FolderPlan, plan_for
from qpasses.commands.job import Job, Result
from qpasses.commands.optimize import optimized
from qpasses.model.destination import is_same_file, writing
from qpasses.model.folders import layouts
from qpasses.model.folders.folder import Folder
from qpasses.model.folders.staging import FolderStaging
from qpasses.model.repair import repaired
from qpasses.model.stored import ModelSource, StoredModel, read
from qpasses.report.data import Report
from qpasses.samples.resolve import resolved

_WORST_LAST = ("exact", "close", "skipped")


class FolderResult(Result):
    """A rewritten folder. Its report has that of each graph under `graphs`."""

    def __init__(self, report: Report, staging: FolderStaging) -> None:
        self.report, self._folder = report, staging

    @property
    def stored(self) -> StoredModel:
        name, *others = self.report["graphs"]
        if others:
            raise UsageError("the folder has several graphs; save it, and load the one you want")
        return replace(read(self._folder.path / name), owner=self._folder)

    def save(self, path: StrPath) -> None:
        """Write the whole folder."""
        staging, validated = (
            FolderStaging(path, self._folder.source),
            Folder.read(self._folder.path),
        )
        try:
            staging.carry_over(validated, validated.entries)
            staging.commit()
        finally:
            staging.discard()


def rewritten(
    command: str, source: ModelSource, output: StrPath | None, job: Job
) -> AbstractContextManager[Result]:
    """Give the validated result. It moves to `output` only if the block ends without an error."""
    if is_folder(source):
        return _rewritten_folder(command, Path(source), output, job)
    if command == "optimize":
        return optimized(source, output, replace(job, options=resolved(job.options, source)))
    from qpasses.commands.quantize import quantized

    return quantized(source, output, job)


def is_folder(source: ModelSource) -> TypeGuard[StrPath]:
    return isinstance(source, str | os.PathLike) and Path(source).is_dir()


def read_folder(source: StrPath, without: StrPath | None = None) -> Folder:
    folder = Folder.read(source, without)
    if not folder.graphs:
        raise InvalidModelError(f"{source}: the folder holds no .onnx file")
    return folder


@contextmanager
def _rewritten_folder(
    command: str, source: Path, output: StrPath | None, job: Job
) -> Iterator[Result]:
    folder = read_folder(source, without=output)
    in_place = output is not None and is_same_file(source, output)
    plan = plan_for(command, folder, job.options, in_place)
    report: Report = {"model": str(source), "target": job.options.target, "graphs": {}}
    report["remarks"] = plan.remarks
    layouts.check_movable(folder, plan.graphs)
    draft = _Draft(folder, plan, output, job.options.target if command == "quantize" else None)
    try:
        job = replace(job, reserved=[draft.staging.path / entry for entry in draft.carried])
        (_optimize_each if command == "optimize" else _quantize_all)(draft, job, report)
        draft.complete(in_place)
        report["validation"] = _overall(report["graphs"])
        yield FolderResult(report, draft.staging)
        draft.staging.commit()
    except BaseException:
        draft.staging.discard()
        raise


class _Draft:
    """A new folder that is being written aside."""

    def __init__(
        self, folder: Folder, plan: FolderPlan, output: StrPath | None, default_for: str | None
    ) -> None:
        self.folder, self.plan, self.default_for, self._label = folder, plan, default_for, output
        self.carried = folder.needed_without([*plan.graphs, *plan.left_out])
        self.staging = FolderStaging(output, folder.path)

    def complete(self, in_place: bool = False) -> None:
        """Add all else, once the graphs are there."""
        staging = self.staging
        changed = layouts.lay_out(self.folder, staging.path, self.plan.graphs, self.default_for)
        for entry in self.carried:
            if entry in changed:
                with writing(self._label or entry):
                    staging.prepare(entry).write_bytes(changed[entry])
            elif (staging.path / entry).is_file():
                raise OutputError(
                    f"{self.folder.path / entry}: a graph's data needs this name; move the file"
                )
        if not in_place:
            staging.carry_over(self.folder, [one for one in self.carried if one not in changed])


def _optimize_each(draft: _Draft, job: Job, report: Report) -> None:
    graphs = draft.plan.graphs
    for graph in graphs if len(graphs) == 1 else progress.counted(graphs, "graphs"):
        source, output = draft.folder.path / graph, draft.staging.prepare(graph)
        own = replace(job, options=graphs[graph])
        with naming(graph, report), rewritten("optimize", source, output, own) as result:
            report["graphs"][graph.as_posix()] = result.report
        gc.collect()  # The command runs with the collector off, and graphs are cycles.


def _quantize_all(draft: _Draft, job: Job, report: Report) -> None:
    from qpasses.commands.application import Application
    from qpasses.commands.seq2seq import default_kl, uncertainties

    def write(into: _Draft) -> dict[str, Report]:
        reports = {}
        for key, graph in application.graphs.items():
            with naming(key, report), graph.written(into.staging.prepare(key)) as result:
                reports[key.as_posix()] = result.report
        return reports

    @contextmanager
    def on_trial() -> Iterator[Path]:
        trial = _Draft(draft.folder, draft.plan, None, draft.default_for)
        try:
            write(trial)
            trial.complete()
            yield trial.staging.path
        finally:
            trial.staging.discard()

    with Application(job, partial(naming, report=report)) as application:
        graphs, calls = dict(draft.plan.graphs), {}
        for graph, options in graphs.items():
            with naming(graph, report):
                graphs[graph] = resolved(options, source := draft.folder.path / graph)
                calls[graph] = uncertainties(graphs[graph], repaired(source), job.runtime)
        for graph, options in graphs.items():
            kl = default_kl([*chain(*calls.values())]) if calls[graph] else options.max_kl
            application.add(graph, draft.folder.path / graph, replace(options, max_kl=kl))
        report |= application.plan(nullcontext(draft.folder.path), on_trial)
        report["graphs"] = write(draft)


@contextmanager
def naming(graph: Path, report: Report) -> Iterator[None]:
    """Name the graph in an error, and give the error the folder's report."""
    try:
        yield
    except QpassesError as error:
        if graph.name not in str(error):
            error.args = (f"{graph.as_posix()}: {error}",)
        if error.report is not None:
            report["graphs"][graph.as_posix()] = error.report | {"error": str(error)}
            error.report = report
        raise


def _overall(graphs: dict[str, Report]) -> Report:
    """Give the verdict of the graph that fared worst."""
    verdicts = {name: report["validation"] for name, report in graphs.items()}
    ranks = {status: rank for rank, status in enumerate(_WORST_LAST)}
    name = max(verdicts, key=lambda name: ranks.get(verdicts[name]["status"], len(ranks)))
    return {"status": verdicts[name]["status"], "summary": f"{name}: {verdicts[name]['summary']}"}
