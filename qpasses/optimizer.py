"""One run: load, rewrite to a fixed point, write aside, validate, move into place, report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from qpasses import progress
from qpasses.benchmark import compare_speed
from qpasses.errors import QpassesError
from qpasses.model.normalize import to_ir
from qpasses.model.specialize import declare_outputs, specialize
from qpasses.model.staging import Staging
from qpasses.model.stored import ModelSource, StoredModel, read
from qpasses.options import Options, StrPath
from qpasses.report import blockers
from qpasses.report.data import Report, Surveyor
from qpasses.rewrite.library import Library
from qpasses.rewrite.manager import rewrite
from qpasses.rewrite.observer import Observer
from qpasses.runtime.client import Runtime
from qpasses.validation.diagnosis import suspecting
from qpasses.validation.validator import Validator
from qpasses.validation.verdict import Verdict

_SKIPPED = Verdict("skipped", "the result was not run")


@dataclass(frozen=True)
class Result:
    """An optimized model, held in the very file that was validated."""

    report: Report
    _staging: Staging
    _original: StoredModel

    def to_proto(self) -> onnx.ModelProto:
        return read(self._staging.path).skeleton().whole()

    def save(self, path: StrPath) -> None:
        """Write the model, with its data file if it has one. The suffix chooses the form."""
        validated = read(self._staging.path)
        staging = Staging(Path(path), self._original, external=bool(validated.data_files))
        try:
            staging.write(validated)
            staging.commit()
        finally:
            staging.discard()


def optimize(model: ModelSource, **options: Any) -> Result:
    """Rewrite a model for a target and validate it. The keywords are those of `Options`."""
    with Runtime() as runtime:
        return run(model, None, Options(**options), runtime)


def run(
    source: ModelSource,
    output: Path | None,
    options: Options,
    runtime: Runtime,
    observers: Sequence[Observer] = (),
) -> Result:
    target = Library.installed(options.rules).select(options)
    progress.doing("reading")
    original = specialize(read(source), options)
    staging = Staging(output, original, options.external_data)
    report: Report = {"model": original.label, "target": target.name}
    try:
        model = to_ir(original)
        validator = None
        if options.verify:
            deployed = target.check_deployed
            validator = Validator(original, options, runtime, deployed=deployed, beside=output)
        observers = [Surveyor(report), *observers]
        with suspecting(original, runtime):
            history, illegal = rewrite(model, target, options, runtime, observers)
        report["before"]["bytes"] = original.size
        report |= {"rules": dict(history.applied.most_common()), **history.notes}
        if illegal:
            report["blockers"] = blockers.entries(illegal)
            raise blockers.error(illegal, target)
        declare_outputs(model, options)
        progress.doing("writing")
        staging.write(model)
        original.check_unchanged()
        candidate = read(staging.path)
        report["after"]["bytes"] = candidate.size
        progress.doing("validating")
        verdict = validator.judge(candidate, history) if validator else _SKIPPED
        report["validation"] = verdict.to_report()
        if failure := verdict.error():
            raise failure
        if options.benchmark:
            progress.doing("timing")
            report["benchmark"] = compare_speed(original, candidate, options, runtime)
        staging.commit()
    except BaseException as error:
        staging.discard()
        if isinstance(error, QpassesError):
            error.report = report
        raise
    return Result(report, staging, original)
