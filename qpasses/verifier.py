"""Check that two models compute the same thing, whatever tool made the second."""

from __future__ import annotations

from dataclasses import dataclass, replace

from qpasses import progress
from qpasses.errors import MismatchError, UnverifiedError
from qpasses.model.normalize import to_ir
from qpasses.model.specialize import specialize
from qpasses.model.stored import ModelSource, StoredModel, read
from qpasses.options import Options
from qpasses.report.data import Report, census
from qpasses.runtime.client import Runtime
from qpasses.validation.validator import Validator


@dataclass(frozen=True)
class Verification:
    report: Report


def run(
    original: ModelSource, candidate: ModelSource, options: Options, runtime: Runtime
) -> Verification:
    if options.rules:
        from qpasses.rewrite.library import Library

        Library.installed(options.rules)  # For the operators that they describe.
    progress.doing("reading")
    trusted = specialize(read(original), options)
    report: Report = {"model": trusted.label, "before": survey(trusted)}
    try:
        if options.runtime == runtime.name:
            validator = Validator(trusted, options, runtime)
            verdict = validator.judge(_read_candidate(candidate, options, report), None)
        else:
            from qpasses.deployment.verify import judge_elsewhere  # It loads every rule.

            other = _read_candidate(candidate, options, report)
            verdict = judge_elsewhere(trusted, other, options, runtime, report)
        report["validation"] = verdict.to_report()
        if failure := verdict.error():
            raise failure
    except (MismatchError, UnverifiedError) as error:
        error.report = report if "validation" in report else None
        raise
    return Verification(report)


def _read_candidate(source: ModelSource, options: Options, report: Report) -> StoredModel:
    candidate = read(source)
    report |= {"candidate": candidate.label, "runtime": options.runtime, "after": survey(candidate)}
    progress.doing("validating")
    return narrowed(candidate, options)


def survey(stored: StoredModel) -> Report:
    """Count the nodes and bytes of a model; refuse one that is not valid."""
    return census(to_ir(stored)) | {"bytes": stored.size}


def narrowed(candidate: StoredModel, options: Options) -> StoredModel:
    """Narrow the candidate as the original was, so far as that has not been done to it already."""
    inputs = candidate.proto.graph.input
    names = {size.dim_param for value in inputs for size in value.type.tensor_type.shape.dim}
    dims = {name: size for name, size in options.dims.items() if name in names}
    return specialize(candidate, replace(options, dims=dims))
