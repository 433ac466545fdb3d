"""Run a decoder as generation does: a prompt, then a token at a time on the cache."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from qpasses.base.arrays import epsilon
from qpasses.base.errors import MismatchError, UnverifiedError
from qpasses.base.options import Options
from qpasses.graph.caches import TOKENS
from qpasses.model.last_token import logits_position
from qpasses.model.specialize import specialize
from qpasses.model.stored import StoredModel
from qpasses.runtime import copies
from qpasses.runtime.client import RunFailure, Runtime
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Program
from qpasses.samples.completion import completed, is_cache
from qpasses.samples.declared import declared_inputs
from qpasses.samples.stream import SampleStream


@dataclass(frozen=True)
class Decoder:
    """A model with a key-value cache, and a sample to model its steps on."""

    program: Program
    sample: Sample
    tokens: str
    """The input that holds the new tokens, as ids or embedded."""

    @classmethod
    def of(cls, program: Program, sample: Sample) -> Self | None:
        """Give None for a model that has no cache, or whose steps cannot be worked out."""
        declared = declared_inputs(program)
        names = [name for name in sample if name.endswith(TOKENS)]
        if len(names) != 1 or np.ndim(sample[names[0]]) < 2 or not np.size(sample[names[0]]):
            return None
        decoder = cls(program, sample, names[0])
        try:
            step = decoder.step(new=1, cached=1)
        except ValueError:
            return None
        return decoder if any(is_cache(declared[name]) for name in step) else None

    @property
    def length(self) -> int:
        return int(self.sample[self.tokens].shape[1])

    def unbatched(self) -> Self:
        """Give the decoder with the first sequence of its sample alone, if the batch is open."""
        if isinstance((declared_inputs(self.program)[self.tokens].shape or ("",))[0], int):
            return self
        batched = {self.tokens: self.sample[self.tokens]} | self._encoder_inputs
        return replace(self, sample={name: value[:1] for name, value in batched.items()})

    def step(self, new: int, cached: int) -> Sample:
        """Make the inputs for `new` tokens after `cached` ones, whose keys and values are noise."""
        declared = declared_inputs(self.program)
        tokens = self.sample[self.tokens].take(np.arange(new), axis=1, mode="wrap")
        given = {self.tokens: tokens} | self._encoder_inputs
        if not cached:
            return completed(given, self.program)
        encoded = max((value.shape[1] for value in self._encoder_inputs.values()), default=cached)
        rng = np.random.default_rng(0)
        for name, empty in completed(given, self.program).items():
            if is_cache(declared[name]):
                shape = [size or (encoded if "encoder" in name else cached) for size in empty.shape]
                given[name] = rng.standard_normal(shape, np.float32).astype(empty.dtype)
        return completed(given, self.program)

    @property
    def _encoder_inputs(self) -> dict[str, Any]:
        return {name: value for name, value in self.sample.items() if name.startswith("encoder")}


def check_last_token(
    source: StoredModel, narrowed: StoredModel, options: Options, runtime: Runtime
) -> None:
    """Hold the logits that `--last-token` made of the source to the last position of its own."""
    whole = specialize(source, replace(options, last_token=False))
    name = whole.proto.graph.output[logits_position(whole)].name
    try:
        programs = [copies.with_float_blocks(copies.program_of(m)) for m in (whole, narrowed)]
        sample = SampleStream(programs[0], options.inputs, runtime).typical()[0]
        decoder = Decoder.of(programs[0], sample)
        # With a single position the two would agree wherever it was picked.
        if decoder and decoder.length < 2:
            sample = decoder.step(new=2, cached=0)
        (wanted,), (got,) = (runtime.run(p.giving([name]), [sample]) for p in programs)
    except RunFailure as failure:
        raise UnverifiedError(
            f"--last-token could not be checked: {failure}; pass --inputs, or --no-verify"
        ) from failure
    last = wanted[name][:, -1:]
    largest = np.abs(last[np.isfinite(last)]).max(initial=0)
    # The kernels for one row and for many add in different orders.
    bound = epsilon(last.dtype) ** 0.5 * largest
    if last.shape != got[name].shape or not np.allclose(got[name], last, 0, bound, equal_nan=True):
        raise MismatchError(f"--last-token: {name!r} is not the last position of the original's")
