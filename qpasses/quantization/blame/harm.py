"""What each layer's error does to the outputs, when it alone is put into the reference."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from qpasses.base import progress
from qpasses.graph.operators import RANDOM
from qpasses.metrics.classes import MAX_KL
from qpasses.metrics.measure import Measure
from qpasses.quantization.blame.walk import Layer
from qpasses.runtime import tensors
from qpasses.runtime.client import Mode, RunFailure, Runtime
from qpasses.runtime.program import Program
from qpasses.validation.alignment.values import Values

_MAX_POSITIONS = 32
"""Of a language model's logits, since each has a score for every token."""
_LEAST_LEFT = 0.1
_ACTIVITY = "weighing layers"
_ERROR = "{}/qpasses_error"


class Harm(NamedTuple):
    """The noise of the worst output, and for a language model the KL."""

    noise: float
    kl: float | None = None
    is_estimated: bool = False
    hidden: float = 1.0
    """How many times more noise the worst part of an output has."""

    @property
    def size(self) -> float:
        return self.noise * self.hidden if self.kl is None else self.kl

    def scaled(self, share: float) -> Harm:
        return Harm(self.noise * share, self.kl and self.kl * share, True, self.hidden)


_Group = tuple[Layer, ...]
Weigh = Callable[[Sequence[Layer]], Harm]


def harms(layers: Sequence[Layer], measure: Weigh, runs: int) -> dict[Layer, Harm]:
    """Weigh each layer, in at most `runs` runs.

    With more layers than that, a third of the runs go to groups, a third to halving the worst
    groups, and a third to the layers that then look worst. The rest are estimated from their group.
    """
    if len(layers) <= runs:
        return {layer: measure([layer]) for layer in progress.counted(layers, _ACTIVITY)}
    pending = _groups(sorted(layers, key=lambda layer: -layer.noise), runs // 3)
    groups: dict[_Group, Harm] = {}
    for run in progress.counted(range(runs), _ACTIVITY):
        if not pending and run >= 2 * runs // 3:
            _single_out(groups, measure)
            continue
        if not pending:
            # One culprit would have all of a group's harm, and even shares 1/n each: guess between.
            shared = (group for group in groups if group[1:])
            worst = max(shared, key=lambda group: groups[group].size / math.sqrt(len(group)))
            pending = [worst[: len(worst) // 2], worst[len(worst) // 2 :]]
            del groups[worst]
        group = pending.pop()
        groups[group] = measure(group)
    return {layer: _share(layer, group, harm) for group, harm in groups.items() for layer in group}


def _groups(layers: Sequence[Layer], count: int) -> list[_Group]:
    """Cut the layers into groups that grow, since the first are the likeliest to do harm."""
    ends = [at + round((len(layers) - count) * (at / count) ** 2) for at in range(count + 1)]
    return [tuple(layers[start:end]) for start, end in itertools.pairwise(ends)]


def _single_out(groups: dict[_Group, Harm], measure: Weigh) -> None:
    """Measure the layer whose estimate is the worst, and take its harm off its group's."""
    estimated = (group for group in groups if group[1:] or groups[group].is_estimated)
    group = max(estimated, key=lambda group: _share(group[0], group, groups[group]).size)
    whole, own = groups.pop(group), measure(group[:1])
    groups[group[:1]] = own
    if group[1:]:
        left = 1 - own.size / whole.size if whole.size > own.size else 0
        groups[group[1:]] = whole.scaled(max(left, _LEAST_LEFT))


def _share(layer: Layer, group: _Group, harm: Harm) -> Harm:
    """Divide a group's harm by the noise that each layer adds."""
    total = sum(min(member.noise, 1) for member in group)
    return harm.scaled(min(layer.noise, 1) / total) if group[1:] else harm


@contextmanager
def measuring(
    layers: Sequence[Layer],
    reference: Values,
    outputs: Collection[str],
    judge: Measure,
    runtime: Runtime,
) -> Iterator[Weigh]:
    """Load the reference once, with an input for the error of each value."""
    names = list(dict.fromkeys(name for layer in layers for name in layer.errors))
    program, fed = _with_error_inputs(reference, names, outputs)
    fed |= {_ERROR.format(name): np.zeros((), np.float32) for name in names}

    def run(group: Sequence[Layer]) -> dict[str, Any]:
        errors: dict[str, Any] = {}
        for name, fetch in (entry for layer in group for entry in layer.errors.items()):
            errors[_ERROR.format(name)] = np.asarray(errors.get(_ERROR.format(name), 0) + fetch())
        results = loaded.run(fed | errors)
        return {
            name: _thinned(one) if name in judge.logits else one for name, one in results.items()
        }

    def measure(group: Sequence[Layer]) -> Harm:
        distances = judge.distances()
        try:
            distances.add(unharmed, run(group))
        except RunFailure:  # The error changed a length, so that the outputs are lost in full.
            return Harm(1.0, MAX_KL if judge.logits else None)
        plain = max(output.noise for output in distances.judged)
        return Harm(
            plain, distances.kl, hidden=distances.noise / plain if 0 < plain < math.inf else 1
        )

    with runtime.load(program, Mode.DEPLOYED) as loaded:
        unharmed = run([])
        yield measure


def _with_error_inputs(
    reference: Values, names: Sequence[str], outputs: Collection[str]
) -> tuple[Program, dict[str, Any]]:
    """Give the program, and its other inputs. Random values are fed, so that runs agree."""
    program = reference.program
    nodes = [node for node in program.nodes if node.op not in RANDOM]
    fed = {name: reference[name] for name in program.leaves(nodes)}
    types = {name: tensors.type_of([value], shaped=True) for name, value in fed.items()}
    model = program.piece(nodes, types, outputs)
    graph, exact = model.graph, {name: f"{name}/qpasses_exact" for name in names}
    for node in graph.node:
        node.output[:] = [exact.get(name, name) for name in node.output]
    for declared in graph.input:
        declared.name = exact.get(declared.name, declared.name)
    for name in names:
        wide, error, total = f"{name}/qpasses_wide", _ERROR.format(name), f"{name}/qpasses_sum"
        graph.input.append(helper.make_tensor_value_info(error, onnx.TensorProto.FLOAT, None))
        graph.node.extend([
            helper.make_node("Cast", [exact[name]], [wide], to=onnx.TensorProto.FLOAT),
            helper.make_node("Add", [wide, error], [total]),
            helper.make_node("Cast", [total], [name], to=tensors.element_type(reference[name])),
        ])  # fmt: skip
    return Program.of(model, program.folder, program), {exact.get(k, k): v for k, v in fed.items()}


def _thinned(logits: Any) -> Any:
    rows = logits.reshape(-1, logits.shape[-1])
    return rows[:: max(len(rows) // _MAX_POSITIONS, 1)]
