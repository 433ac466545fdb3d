"""One run: load, rewrite to a fixed point, write aside, validate, move into place, report."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from qpasses.errors import IllegalNodesError, QpassesError
from qpasses.graph.operators import describe
from qpasses.model.normalize import to_ir
from qpasses.model.staging import Staging
from qpasses.model.stored import ModelSource, read
from qpasses.options import Options, StrPath
from qpasses.report.data import Report, census
from qpasses.rewrite.library import Library
from qpasses.rewrite.manager import Blocker, rewrite
from qpasses.runtime.client import Runtime
from qpasses.validation.validator import Validator
from qpasses.validation.verdict import Verdict


@dataclass(frozen=True)
class Result:
    """An optimized model, held in the very file that was validated."""

    report: Report
    _staging: Staging

    def to_proto(self) -> onnx.ModelProto:
        return onnx.load(self._staging.path)

    def save(self, path: StrPath) -> None:
        staging = Staging(Path(path))
        staging.write(to_ir(read(self._staging.path)))
        staging.commit()


def optimize(model: ModelSource, **options: Any) -> Result:
    """Rewrite a model for a target and validate it. The keywords are those of `Options`."""
    with Runtime() as runtime:
        return run(model, None, Options(**options), runtime)


def run(source: ModelSource, output: Path | None, options: Options, runtime: Runtime) -> Result:
    target = Library.installed().select(options)
    original = read(source)
    staging = Staging(output)
    report: Report = {"target": target.name}
    try:
        model = to_ir(original)
        validator = Validator(original, options, runtime) if options.verify else None
        report["before"] = census(model) | {"bytes": original.size}
        history, blockers = rewrite(model, target, options, runtime)
        if blockers:
            raise _illegal(blockers, target.name)
        staging.write(model)
        candidate = read(staging.path)
        report["after"] = census(model) | {"bytes": candidate.size}
        report["rules"] = dict(history.applied.most_common())
        report |= history.notes
        verdict = validator.judge(candidate, history) if validator else Verdict("skipped", "")
        report["validation"] = verdict.to_report()
        if failure := verdict.error():
            raise failure
        staging.commit()
    except BaseException as error:
        staging.discard()
        if isinstance(error, QpassesError):
            error.report = report
        raise
    return Result(report, staging)


def _illegal(blockers: list[Blocker], target: str) -> IllegalNodesError:
    node, objection, refusal = blockers[0]
    return IllegalNodesError(
        f"{len(blockers)} nodes cannot run on {target}: {describe(node)} {objection}"
        + (f", and cannot be lowered: {refusal}" if refusal else "")
    )
