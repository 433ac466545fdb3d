"""Run a model on the runtime that it ships on, and say what is wrong."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

import numpy as np
from onnx.parser import parse_model

from qpasses.base.arrays import total_size
from qpasses.base.errors import UnverifiedError
from qpasses.base.options import Options
from qpasses.metrics import tolerances
from qpasses.model.stored import StoredModel
from qpasses.runtime import copies
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Cause, Mode, RunFailure, Sample
from qpasses.runtime.program import Program
from qpasses.samples.stream import SampleStream
from qpasses.samples.work import Work, counting
from qpasses.validation.alignment.elsewhere import cut_at_steps, one_of_each_layer
from qpasses.validation.alignment.numbering import Numbering
from qpasses.validation.alignment.pairs import Aligner
from qpasses.validation.deployment.placement import misplaced
from qpasses.validation.pieces.findings import Finding, Mismatch, Uncheckable
from qpasses.validation.pieces.pair import Pair
from qpasses.validation.whole import Noise, errors
from qpasses.validation.wording import uncheckable

_MAX_GPU_WORK = 2**30
"""Multiplications. On an emulated GPU they take some ten seconds, so more are not run whole."""
_STILL_RANDOM = ("Bernoulli", "Multinomial")
"""What `with_fixed_draws` cannot hold still."""
_SOURCE_LOCATION = re.compile(r"(?:Exception from |Check '[^']*' failed at )?\S+\.[ch]pp:\d+: ")
_TRIVIAL = '<ir_version: 8, opset_import: ["": 13]> g (float[4] x) => (float[4] y) { y = Relu(x) }'

_OVERFLOWING = """<ir_version: 8, opset_import: ["": 13]> g (float[1,2] x) => (float[1,1] y)
  <float s = {1}, uint8 z = {0}, int8[2,1] w = {127, 127}> {
  q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  e = DequantizeLinear(w, s)
  y = MatMul(d, e)
}"""


class Kind(Enum):
    REFUSED = auto()
    WRONG = auto()
    MISPLACED = auto()


@dataclass(frozen=True)
class Fault:
    kind: Kind
    reason: str
    """Reads on from the node: "node 'a' (Op) ..."."""
    sample: Sample
    values: Sequence[str] = ()
    """The outputs of the nodes at fault, where those are known."""
    may_be_the_size: bool = False
    """The runtime loaded the model, and failed only as it ran."""
    mismatch: Mismatch | None = None


def is_unfit_host(runtime: Runtime, options: Options) -> bool:
    """Tell whether OpenVINO's kernels saturate here, but not on the CPU of the result."""
    if runtime.name != "openvino" or options.cpu in (None, "avx2"):
        return False
    sample = {"x": np.full((1, 2), 255, np.float32)}
    (outputs,) = runtime.run(Program.of(parse_model(_OVERFLOWING)), [sample])
    return bool(outputs["y"].item() != 2 * 255 * 127)


@contextmanager
def probing(name: str, onnxruntime: Runtime, options: Options) -> Iterator[Probe]:
    """Start a runtime. Raises UnverifiedError unless it loads a trivial model."""
    with Runtime(name) as runtime:
        try:
            runtime.run(Program.of(parse_model(_TRIVIAL)), [])
        except RunFailure as failure:
            why = f"{name} does not start: {_reason(failure)}{runtime.backend.advice}"
            raise UnverifiedError(why) from None
        if is_unfit_host(runtime, options):
            raise UnverifiedError(f"it is for --cpu {options.cpu}, and this CPU lacks VNNI")
        yield Probe(runtime, onnxruntime, options)


@dataclass(frozen=True)
class Probe:
    """Each method raises UnverifiedError or RunFailure if there is nothing to compare with."""

    runtime: Runtime
    onnxruntime: Runtime
    options: Options

    def sample_lists(self, model: StoredModel) -> Iterator[list[Sample]]:
        """Give the user's samples and generated ones, each list for when the last was refused."""
        program = _reference(model)
        for samples in SampleStream(program, self.options.inputs, self.onnxruntime).growing():
            # These runtimes take an input that has a default for a constant.
            fed: list[Sample] = [
                {k: v for k, v in s.items() if k not in program.defaults} for s in samples
            ]
            yield [min(fed, key=total_size)] if self.runtime.backend.is_gpu else fed

    def model_fault(self, model: StoredModel) -> Fault | None:
        """Give the first fault, at the first sizes that the runtime takes."""
        fault = None
        for samples in self.sample_lists(model):
            fault = self.fault(model, samples)
            if fault is None or not fault.may_be_the_size:
                break
        return fault

    def fault(self, model: StoredModel, samples: Sequence[Sample]) -> Fault | None:
        """Give the first fault. Pieces are run only on samples whose outputs are off."""
        if fault := self.placement_fault(model, samples[0]):
            return fault
        if work := self.too_much_work(model, samples[0]):
            align = partial(one_of_each_layer, work, _MAX_GPU_WORK)
            return self._in_pieces(model, samples[0], align=align)
        expected = self.onnxruntime.run(_reference(model), samples)
        with self.runtime.load(_as_written(model)) as session:
            actual = []
            for sample in samples:
                try:
                    actual.append(session.run(sample))
                except RunFailure as failure:
                    return self._refused(failure, sample)
        for sample, wanted, got in zip(samples, expected, actual, strict=True):
            is_off = max(errors([wanted], [got]).values()) > tolerances.FLOAT32
            if is_off and (fault := self._in_pieces(model, sample, wanted, got)):
                return fault
        return None

    def piece_fault(self, model: StoredModel, sample: Sample) -> Fault | None:
        """Give the first piece that is off by more than rounding, whatever the outputs say."""
        return self._in_pieces(model, sample)

    def gross_fault(self, model: StoredModel, sample: Sample) -> Fault | None:
        """Give a refusal, or an error well above the quantization noise. It takes one run."""
        try:
            (got,) = self.runtime.run(_as_written(model), [sample])
        except RunFailure as failure:
            return self._refused(failure, sample)
        (wanted,) = self.onnxruntime.run(_reference(model), [sample])
        return self._in_whole(model, sample, wanted, got, tolerances.GROSS)

    def placement_fault(self, model: StoredModel, sample: Sample) -> Fault | None:
        if not self.runtime.backend.is_gpu:
            return None
        try:
            nodes = misplaced(model, self.runtime, self.options.keep)
        except RunFailure as failure:
            return self._refused(failure, sample)
        values = [node.outputs[0].name or "" for node in nodes]
        others = f" (as do {len(nodes) - 1} more)" if nodes[1:] else ""
        why = f"runs on the CPU instead of {self.runtime.name}{others}"
        return Fault(Kind.MISPLACED, why, sample, values) if nodes else None

    def distance_as_deployed(self, model: StoredModel) -> float:
        """Give the relative error of the worst output under the runtime's default settings."""
        failure = RunFailure("no sample runs")
        for *_, sample in self.sample_lists(model):
            try:
                got = self.runtime.run(_as_written(model), [sample], Mode.DEPLOYED)
            except RunFailure as refusal:
                failure = refusal
            else:
                return max(errors(self.onnxruntime.run(_reference(model), [sample]), got).values())
        raise failure

    def too_much_work(self, model: StoredModel, sample: Sample) -> Work | None:
        """Give the work of a sample, if the runtime is not to run the model whole."""
        if not self.runtime.backend.is_gpu:
            return None
        (counts,) = self.onnxruntime.run(counting(program := _reference(model)), [sample])
        work = Work.of(program, sample, counts)
        return work if work.on(sample) > _MAX_GPU_WORK else None

    def extent(self, model: StoredModel) -> str:
        """Say what was left out of the model's run, if anything."""
        if self.runtime.backend.is_gpu and self.too_much_work(
            model, next(self.sample_lists(model))[0]
        ):
            return " Of a model this heavy, only one of each of the lighter layers is run."
        return ""

    def _in_pieces(
        self, model: StoredModel, sample: Sample, *outputs: Sample, align: Aligner = cut_at_steps
    ) -> Fault | None:
        """Check each piece; and then the whole, if the `outputs` of both sides are given."""
        reference, findings = _reference(model), list[Finding]()
        if not reference.operators.isdisjoint(_STILL_RANDOM):
            raise UnverifiedError("it runs there, but draws other random numbers than onnxruntime")
        sides = reference, copies.program_of(model), align, self.onnxruntime, self.runtime
        try:
            Pair(*sides, Numbering()).check_on([sample], findings)
        except Uncheckable as problem:
            raise UnverifiedError(uncheckable(problem)) from None
        except Mismatch as mismatch:
            why = f"is computed wrongly by {self.runtime.name}"
            return Fault(Kind.WRONG, why, sample, [mismatch.finding.value], mismatch=mismatch)
        relative = (f.difference for f in findings if f.difference.unit == "relative")
        widest = max((max(own.error, own.bound) for own in relative), default=0)
        floor = min(max(tolerances.WHOLE, widest), tolerances.HALF_ULPS * 2.0**-10)
        return self._in_whole(model, sample, outputs[0], outputs[1], floor) if outputs else None

    def _in_whole(
        self, model: StoredModel, sample: Sample, wanted: Sample, got: Sample, floor: float
    ) -> Fault | None:
        if max(errors([wanted], [got]).values()) <= floor:
            return None
        noise = Noise(_reference(model), [sample], [wanted], self.onnxruntime)
        for _, error, _, is_within in noise.drifts([got], floor):
            if not is_within:
                size = f"off by {error:.1%}" if error < math.inf else "wrong in shape or not finite"
                return Fault(Kind.WRONG, f"is {size} on {self.runtime.name}", sample)
        return None

    def _refused(self, failure: RunFailure, sample: Sample) -> Fault:
        name = self.runtime.name
        if self.runtime.backend.is_gpu and "f16" in str(failure):
            raise UnverifiedError("the device here has no float16, so only placement was checked")
        is_abort = failure.cause == Cause.ABORT
        why = f"crashes {name}" if is_abort else f"is refused by {name}: {_reason(failure)}"
        return Fault(Kind.REFUSED, why, sample, (), is_abort or failure.cause == Cause.INPUTS)


def _as_written(model: StoredModel) -> Program:
    return Program.of(model.proto, model.folder, model)


def _reference(model: StoredModel) -> Program:
    program = copies.program_of(model)
    copies.pin_seeds(program)
    return copies.with_float_blocks(program)


def _reason(failure: RunFailure) -> str:
    """Give the runtime's own message, less the places in its source."""
    return _SOURCE_LOCATION.sub("", str(failure)).strip()
