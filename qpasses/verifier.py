"""Check that two models compute the same thing, whatever tool made the second."""

from __future__ import annotations

from dataclasses import dataclass, replace

from qpasses import progress
from qpasses.model.normalize import to_ir
from qpasses.model.specialize import specialize
from qpasses.model.stored import ModelSource, StoredModel, read
from qpasses.options import Options
from qpasses.report.data import Report, census
from qpasses.runtime.client import Runtime
from qpasses.runtime.extras import extra_runtime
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
    if options.runtime == runtime.name:
        return _compare(original, candidate, options, runtime, None)
    with extra_runtime(options.runtime) as other:
        other.start()
        return _compare(original, candidate, options, runtime, other)


def _compare(
    original: ModelSource,
    candidate: ModelSource,
    options: Options,
    runtime: Runtime,
    candidate_runtime: Runtime | None,
) -> Verification:
    progress.doing("reading")
    trusted = specialize(read(original), options)
    report: Report = {"model": trusted.label, "before": _survey(trusted)}
    validator = Validator(trusted, options, runtime, candidate_runtime=candidate_runtime)
    other = read(candidate)
    report |= {"candidate": other.label, "runtime": options.runtime, "after": _survey(other)}
    progress.doing("validating")
    verdict = validator.judge(_narrowed(other, options), None)
    report["validation"] = verdict.to_report()
    if failure := verdict.error():
        failure.report = report
        raise failure
    return Verification(report)


def _survey(stored: StoredModel) -> Report:
    """Also refuses a model that is not valid."""
    return census(to_ir(stored)) | {"bytes": stored.size}


def _narrowed(candidate: StoredModel, options: Options) -> StoredModel:
    """Narrow the candidate as the original was, so far as that has not been done to it already."""
    inputs = candidate.proto.graph.input
    names = {size.dim_param for one in inputs for size in one.type.tensor_type.shape.dim}
    dims = {name: size for name, size in options.dims.items() if name in names}
    return specialize(candidate, replace(options, dims=dims))
