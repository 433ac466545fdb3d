"""`compare`: how far one model is from another, and which layers are to blame."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from qpasses.base import progress
from qpasses.base.errors import MismatchError, OutputError, UnverifiedError, UsageError
from qpasses.base.options import MAX_DB, Options
from qpasses.commands.benchmark import compare_speed
from qpasses.commands.verify import Verification, read_pair
from qpasses.metrics.measure import Measure
from qpasses.metrics.outputs import Budget, Distances, decibels
from qpasses.model.stored import ModelSource
from qpasses.quantization.blame.blame import blame
from qpasses.quantization.blame.pair import Pair
from qpasses.report.data import Report
from qpasses.runtime.client import RunFailure, Runtime
from qpasses.runtime.draws import with_fixed_draws
from qpasses.runtime.messages import Mode, Sample
from qpasses.runtime.session import Session
from qpasses.samples.given import GivenSamples
from qpasses.samples.stream import SampleStream

_GENERATED = "The inputs were generated. Real ones, given with --inputs, may tell another story."
_UNEXPLAINED = (
    "The layers, each run by itself, account for little of the error. The rest comes of errors "
    "that act together, or of the kernels that onnxruntime fuses layers into."
)
_UNEXPLAINED_DB, _NEGLIGIBLE_DB = 10, 60


class _Worst(NamedTuple):
    position: int
    error: float
    distances: Distances


def compared(
    reference: ModelSource, candidate: ModelSource, options: Options, runtime: Runtime
) -> Verification:
    """Measure the candidate against the reference; raise MismatchError if it misses a budget."""
    first, second, report = read_pair(reference, candidate, options)
    pair = Pair.of(first, second)
    given = GivenSamples(options.inputs, pair.reference)
    samples = given or SampleStream(pair.reference, (), runtime).typical()
    budget = Budget(options.min_snr, options.max_kl)
    try:
        measure = _fitted(pair, samples, budget, runtime)
        distances, worst = _measured(pair, samples, measure, runtime)
    except UnverifiedError as error:
        if given:
            raise
        raise UnverifiedError(f"{error}; the inputs were generated, so try --inputs") from error
    report |= {"samples": len(samples), "outputs": distances.to_report(), "layers": []}
    report["worst_sample"] = worst.position
    report["remarks"] = [*pair.remarks(), *([] if given else [_GENERATED])]
    if distances.snr_db < MAX_DB:
        try:
            report["layers"] = blame(pair, samples[worst.position], measure, runtime)
        except (RunFailure, OSError, OutputError) as failure:
            report["remarks"].append(f"The layers could not be compared: {failure}")
        else:
            report["remarks"] += _unexplained(worst.distances, report["layers"])
    progress.doing("timing")
    timed = replace(options, inputs=[samples[0]] if given else ())
    report["benchmark"] = compare_speed(first, second, timed, runtime, pair.for_candidate)
    if limits := budget.to_report():
        report["budget"] = limits
    if misses := budget.misses(distances):
        raise _missed(misses, report)
    return Verification(report)


def _measured(
    pair: Pair, samples: Sequence[Sample], measure: Measure, runtime: Runtime
) -> tuple[Distances, _Worst]:
    """Run both models as they would be deployed. Also give the sample with the most error."""
    total, worst = measure.distances(), _Worst(0, -1, Distances())
    with (
        runtime.load(with_fixed_draws(pair.reference), Mode.DEPLOYED) as reference,
        runtime.load(with_fixed_draws(pair.candidate), Mode.DEPLOYED) as candidate,
    ):
        for at, sample in enumerate(progress.counted(samples, "comparing outputs")):
            wanted = _outputs(reference, sample, "reference", at)
            got = _outputs(candidate, pair.for_candidate(sample), "candidate", at)
            own = measure.distances()
            own.add(
                {name: wanted[name] for name in pair.outputs},
                {name: got[other] for name, other in pair.outputs.items()},
            )
            total.merge(own)
            if (error := Budget().or_default(total.logits).spent(own)) > worst.error:
                worst = _Worst(at, error, own)
    return total, worst


def _outputs(loaded: Session, sample: Sample, side: str, at: int) -> dict[str, Any]:
    try:
        return loaded.run(sample)
    except RunFailure as failure:
        message = f"onnxruntime cannot run the {side} on sample {at + 1}: {failure}"
        raise UnverifiedError(message) from failure


def _fitted(pair: Pair, samples: Sequence[Sample], budget: Budget, runtime: Runtime) -> Measure:
    try:
        measure = Measure.fit(pair.reference, samples, runtime, budget.min_snr is not None)
    except RunFailure as failure:
        raise UnverifiedError(f"onnxruntime cannot run the reference: {failure}") from failure
    logits = [name for name in measure.logits if name in pair.outputs]
    if budget.max_kl is not None and not logits:
        raise UsageError(
            "--max-kl needs a language model's logits, and none is here; use --min-snr"
        )
    return replace(measure, logits=logits)


def _unexplained(distances: Distances, layers: Sequence[Report]) -> list[str]:
    explained = decibels(1, sum(10 ** (-layer["snr_db"] / 10) for layer in layers))
    weighed = [output for output in distances if output.is_logits] or distances.judged
    if any(output.shape_mismatches for output in weighed):
        return []
    snr = decibels(1, max(output.noise for output in weighed))
    return [_UNEXPLAINED] if snr < min(explained - _UNEXPLAINED_DB, _NEGLIGIBLE_DB) else []


def _missed(misses: Sequence[str], report: Report) -> MismatchError:
    others = f" (and {len(misses) - 1} more)" if misses[1:] else ""
    culprit = (
        f"; node {report['layers'][0]['node']!r} does the most harm" if report["layers"] else ""
    )
    error = MismatchError(f"the budget is missed: {misses[0]}{others}{culprit}")
    error.report = report
    return error
