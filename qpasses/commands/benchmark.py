"""`--benchmark`: time the original and the result here, as they would be deployed."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from statistics import median, quantiles

import numpy as np

from qpasses.base.errors import UnverifiedError
from qpasses.base.options import Options
from qpasses.commands.decoding import Decoder
from qpasses.model.stored import StoredModel
from qpasses.report.data import Report
from qpasses.runtime.client import Mode, RunFailure, Runtime
from qpasses.runtime.copies import program_of
from qpasses.runtime.messages import SECONDS, Sample
from qpasses.runtime.program import Program
from qpasses.runtime.session import Session
from qpasses.samples.stream import SampleStream

_BUDGET_SECONDS = 3
_MIN_ROUNDS, _MAX_ROUNDS = 5, 200
_PROMPT_TOKENS = 256
_TIMED_AT_HOME = ("openvino",)
"""Targets that are timed on their own runtime, if it is installed and can run the original."""


def compare_speed(
    original: StoredModel,
    result: StoredModel,
    options: Options,
    runtime: Runtime,
    fit: Callable[[Sample], Sample] = dict,
) -> Report:
    """Time the two in turns on the first sample, which `fit` adapts for the second model.

    A decoder also gets `steps`: a prompt, and a token after it. The prompt then gives the
    benchmark's own figures.
    """
    try:
        sample = SampleStream(program_of(original), options.inputs, runtime).typical()[0]
        steps = _steps(original, sample, is_given=bool(options.inputs))

        def timed_on(timer: Runtime) -> Report:
            programs = (Program.of(model.proto, model.folder) for model in (original, result))
            first, second = (timer.load(p, Mode.TIMED, threads=options.threads) for p in programs)
            setting = {"runtime": timer.name, "threads": options.threads}
            with first as before, second as after:

                def timing(inputs: Sample) -> Report:
                    return (
                        _summary(_take_turns(before, after, inputs, fit(inputs)), inputs) | setting
                    )

                # A model may have too few positions for these steps, or a cache of fixed length.
                with suppress(RunFailure):
                    if timings := {name: timing(inputs) for name, inputs in steps.items()}:
                        named = [{"name": name} | figures for name, figures in timings.items()]
                        return timings["prompt"] | {"steps": named}
                return timing(sample)

        if options.target in _TIMED_AT_HOME:
            with suppress(RunFailure, UnverifiedError), Runtime(options.target) as own:
                return timed_on(own)
        return timed_on(runtime)
    except RunFailure as failure:
        return {"error": str(failure)}


def _steps(model: StoredModel, sample: Sample, is_given: bool) -> dict[str, Sample]:
    """Give a decoder's two steps. The prompt is as long as the user's, if they gave one."""
    decoder = Decoder.of(Program.of(model.proto, model.folder), sample)
    if decoder is None:
        return {}
    length = decoder.length if is_given and decoder.length > 1 else _PROMPT_TOKENS
    decoder = decoder if is_given else decoder.unbatched()
    return {"prompt": decoder.step(new=length, cached=0), "token": decoder.step(1, cached=length)}


def _take_turns(
    before: Session, after: Session, sample: Sample, fitted: Sample
) -> list[tuple[float, float]]:
    def one_round() -> tuple[float, float]:
        return before.run(sample)[SECONDS], after.run(fitted)[SECONDS]

    one_round()  # The first run also loads, and allocates.
    rounds: list[tuple[float, float]] = []
    end = time.monotonic() + _BUDGET_SECONDS
    while len(rounds) < _MIN_ROUNDS or (len(rounds) < _MAX_ROUNDS and time.monotonic() < end):
        rounds.append(one_round())
    return rounds


def _summary(rounds: list[tuple[float, float]], sample: Sample) -> Report:
    """Give the median times and their ratio, which the spread of the middle half takes in."""
    before, after = (median(times) for times in zip(*rounds, strict=True))
    low, _, high = quantiles((old / new for old, new in rounds), method="inclusive")
    arrays = {name: value for name, value in sample.items() if isinstance(value, np.ndarray)}
    return {
        "speedup": before / after,
        "low": min(low, before / after),
        "high": max(high, before / after),
        "rounds": len(rounds),
        "before_ms": 1e3 * before,
        "after_ms": 1e3 * after,
        "shapes": {name: list(array.shape) for name, array in arrays.items()},
    }
