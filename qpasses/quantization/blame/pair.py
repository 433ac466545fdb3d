"""Two models side by side, whose inputs and outputs may differ in name and in float type."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qpasses.base.arrays import is_float, saturating_cast
from qpasses.base.errors import UsageError
from qpasses.model.stored import StoredModel
from qpasses.runtime import copies
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Program
from qpasses.samples.declared import declared_inputs
from qpasses.samples.given import GivenSamples


@dataclass(frozen=True)
class Pair:
    reference: Program
    candidate: Program
    inputs: dict[str, str]
    """The candidate's name for each input of the reference that it takes."""
    outputs: dict[str, str]

    @classmethod
    def of(cls, reference: StoredModel, candidate: StoredModel) -> Pair:
        first, second = copies.program_of(reference), copies.program_of(candidate)
        copies.pin_seeds(second, copies.pin_seeds(first))
        inputs = _paired(_required(first), _required(second))
        inputs |= {name: name for name in first.inputs if name in second.inputs}
        if not (outputs := _paired(first.outputs, second.outputs)):
            raise UsageError(
                f"the models share no output: the reference gives {_listed(first.outputs)}, and "
                f"the candidate {_listed(second.outputs)}; pick values of both with --outputs"
            )
        return cls(first, second, inputs, outputs)

    def for_candidate(self, sample: Sample) -> Sample:
        """Give the reference's sample the names and types that the candidate takes."""
        declared = declared_inputs(self.candidate)
        renamed = {self.inputs[name]: sample[name] for name in sample if name in self.inputs}
        for name, value in renamed.items():
            if is_float(value) and declared[name].dtype.is_floating_point():
                renamed[name] = saturating_cast(value, declared[name].dtype.numpy())
        try:
            return GivenSamples([renamed], self.candidate)[0] if declared else {}
        except UsageError as error:
            raise UsageError(f"the candidate cannot take the reference's {error}") from error

    def remarks(self) -> Iterator[str]:
        for kind, names in (("input", self.inputs), ("output", self.outputs)):
            if renamed := [(old, new) for old, new in names.items() if old != new]:
                yield "The {}s are paired by position, such as {!r} with {!r}.".format(
                    kind, *renamed[0]
                )
        if missing := [name for name in self.reference.outputs if name not in self.outputs]:
            yield f"The candidate lacks these outputs, which are left out: {_listed(missing)}."


def _required(program: Program) -> list[str]:
    return [name for name in program.inputs if name not in program.defaults]


def _paired(first: Sequence[str], second: Sequence[str]) -> dict[str, str]:
    """Pair equal names, then the rest in order if as many are left on each side."""
    only_first = [name for name in first if name not in second]
    only_second = [name for name in second if name not in first]
    is_even = len(only_first) == len(only_second)
    by_position = dict(zip(only_first, only_second, strict=True)) if is_even else {}
    return {name: by_position.get(name, name) for name in first if is_even or name in second}


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if names[3:] else "")
