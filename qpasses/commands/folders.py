"""Run `optimize` or `quantize` on one model, or on each graph of a folder."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

from qpasses.base import progress
from qpasses.base.errors import InvalidModelError, OutputError, QpassesError, UsageError
from qpasses.base.options import StrPath
from qpasses.commands.folder_plan import plan_for
from qpasses.commands.job import Job, Result
from qpasses.model.destination import is_same_file, writing
from qpasses.model.folders import layouts
from qpasses.model.folders.folder import Folder
from qpasses.model.folders.staging import FolderStaging
from qpasses.model.stored import ModelSource, StoredModel, read
from qpasses.report.data import Report
from qpasses.samples.resolve import resolved

_Rewrite = Callable[[ModelSource, StrPath | None, Job], AbstractContextManager[Result]]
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
    if isinstance(source, str | os.PathLike) and Path(source).is_dir():
        return _rewritten_folder(command, Path(source), output, job)
    return _rewrite(command)(source, output, replace(job, options=resolved(job.options, source)))


def _rewrite(command: str) -> _Rewrite:
    if command == "optimize":
        from qpasses.commands.optimize import optimized

        return optimized
    from qpasses.commands.quantize import quantized

    return quantized


@contextmanager
def _rewritten_folder(
    command: str, source: Path, output: StrPath | None, job: Job
) -> Iterator[Result]:
    folder = Folder.read(source, without=output)
    if not folder.graphs:
        raise InvalidModelError(f"{source}: the folder holds no .onnx file")
    in_place = output is not None and is_same_file(source, output)
    report: Report = {"model": str(source), "target": job.options.target, "graphs": {}}
    plan, report["remarks"] = plan_for(command, folder, job.options)
    layouts.check_movable(folder, plan)
    carried = folder.needed_without(plan)
    staging = FolderStaging(output, source)
    try:
        reserved = [staging.path / entry for entry in carried]
        for graph in plan if len(plan) == 1 else progress.counted(plan, "graphs"):
            own = replace(job, options=plan[graph], reserved=reserved)
            with (
                _reporting(report, graph),
                rewritten(command, source / graph, staging.prepare(graph), own) as result,
            ):
                report["graphs"][graph.as_posix()] = result.report
            gc.collect()  # The command runs with the collector off, and graphs are cycles.
        changed = layouts.lay_out_chunks(folder, staging.path, plan)
        for entry in carried:
            if entry in changed:
                with writing(output or entry):
                    staging.prepare(entry).write_bytes(changed[entry])
            elif (staging.path / entry).is_file():
                raise OutputError(
                    f"{source / entry}: a graph's data needs this name; move the file"
                )
        if not in_place:
            staging.carry_over(folder, [entry for entry in carried if entry not in changed])
        report["validation"] = _overall(report["graphs"])
        yield FolderResult(report, staging)
        staging.commit()
    except BaseException:
        staging.discard()
        raise


@contextmanager
def _reporting(report: Report, graph: Path) -> Iterator[None]:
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
