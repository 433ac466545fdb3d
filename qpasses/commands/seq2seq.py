"""The default budget of an encoder-decoder, whose text has one right wording.

One token that flips changes those after it, so a chat model's KL is far too loose. Tokens flip
where the best two nearly tie. The share that do goes as the root of the KL times the density of
such ties, for which the chance that the model gives to all but its best token stands in.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from qpasses.base.arrays import Array
from qpasses.base.options import Options
from qpasses.metrics.outputs import logits_among
from qpasses.model.stored import StoredModel
from qpasses.quantization.sampling import spread
from qpasses.runtime.client import Mode, RunFailure, Runtime
from qpasses.runtime.copies import program_of
from qpasses.samples.given import GivenSamples

_KL_TIMES_UNCERTAINTY = 0.00025
"""With this, a translation by T5 keeps over 95% of its words."""
_LEAST_KL, _MOST_KL = 0.0005, 0.005
"""Eight bits reach little below the first. Other data may be harder than the samples are."""
_SAMPLES = 128


def default_kl(uncertainties: Sequence[float]) -> float:
    """Give the KL for all of a folder's decoders, from the calls of them all.

    The graph for the first token has a small part of the text, and the least sure one.
    """
    kl = _KL_TIMES_UNCERTAINTY / max(float(np.nan_to_num(np.mean(uncertainties), nan=1)), 1e-9)
    return round(min(max(kl, _LEAST_KL), _MOST_KL), 4)


def uncertainties(options: Options, model: StoredModel, runtime: Runtime) -> list[float]:
    """Measure each call of a decoder that attends to an encoder, unless a budget was stated."""
    reads_encoder = any("encoder" in declared.name for declared in model.proto.graph.input)
    if not reads_encoder or (options.min_snr, options.max_kl) != (None, None):
        return []
    program = program_of(model)
    samples = spread(GivenSamples(options.inputs, program, needs_many=True), _SAMPLES)
    with suppress(RunFailure, IndexError):  # Planning says what is wrong with the samples.
        (first,) = runtime.run(program, [samples[0]], Mode.DEPLOYED)
        if logits := logits_among(first, program)[:1]:
            with runtime.load(program.giving(logits), Mode.DEPLOYED) as session:
                return [_uncertainty(*session.run(sample).values()) for sample in samples]
    return []


def _uncertainty(logits: Array) -> float:
    """Give the chance of all but the best token, at the last position."""
    last = (logits[:, -1] if logits.ndim == 3 else logits).astype(np.float64)
    return float(np.mean(1 - 1 / np.exp(last - last.max(-1, keepdims=True)).sum(-1)))
