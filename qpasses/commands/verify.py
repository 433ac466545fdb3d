"""`verify`: check that two models compute the same thing, whatever tool made the second."""

from __future__ import annotations

from dataclasses import dataclass, replace

from qpasses.base import progress
from qpasses.base.options import Options
from qpasses.commands.job import Job
from qpasses.model.normalize import to_ir
from qpasses.model.repair import repaired
from qpasses.model.specialize import specialize
from qpasses.model.stored import ModelSource, StoredModel, read
from qpasses.report.data import Report, census
from qpasses.rewrite.library import Library
from qpasses.rewrite.narrowing import narrowed_by_rules
from qpasses.runtime.backends import backend_named
from qpasses.runtime.client import Runtime
from qpasses.validation.validator import Validator


@dataclass(frozen=True)
class Verification:
    report: Report


def verified(
    original: ModelSource, candidate: ModelSource, options: Options, runtime: Runtime
) -> Verification:
    """Raise MismatchError or UnverifiedError unless the two compute the same function."""
    backend_named(options.runtime)
    trusted, other, report = read_pair(original, candidate, options)
    progress.doing("validating")
    report["runtime"] = options.runtime
    if options.runtime == runtime.name:
        verdict = Validator(trusted, options, runtime).judge(other, None)
    else:
        from qpasses.commands.verify_elsewhere import judged_elsewhere  # It loads every rule.

        verdict, report["remarks"] = judged_elsewhere(trusted, other, Job.of(options, runtime))
    report["validation"] = verdict.to_report()
    if failure := verdict.error():
        failure.report = report
        raise failure
    return Verification(report)


def read_pair(
    first: ModelSource, second: ModelSource, options: Options
) -> tuple[StoredModel, StoredModel, Report]:
    """Read a trusted model and a candidate, both narrowed; and begin the report on them."""
    library = Library.installed(options.rules, lazily=True)  # Rules files describe operators.
    progress.doing("reading")
    trusted = specialize(repaired(first), options)
    report: Report = {"model": trusted.label, "before": survey(trusted)}
    candidate = read(second)
    report |= {"candidate": candidate.label, "after": survey(candidate)}
    pair = trusted, narrowed(candidate, options)
    trusted, candidate = (narrowed_by_rules(stored, options, library) for stored in pair)
    return trusted, candidate, report


def survey(stored: StoredModel) -> Report:
    """Count the nodes and bytes of a model; refuse one that is not valid."""
    return census(to_ir(stored)) | {"bytes": stored.size}


def narrowed(candidate: StoredModel, options: Options) -> StoredModel:
    """Narrow the candidate as the original was, so far as that has not been done to it already."""
    inputs = candidate.proto.graph.input
    names = {size.dim_param for value in inputs for size in value.type.tensor_type.shape.dim}
    dims = {name: size for name, size in options.dims.items() if name in names}
    return specialize(candidate, replace(options, dims=dims))
