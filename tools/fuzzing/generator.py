"""From a seed to a model that onnxruntime runs, with inputs for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from random import Random
from typing import Any

import numpy as np
import onnx

from qpasses.rewrite import Array
from qpasses.runtime.client import RunFailure, Runtime
from qpasses.runtime.program import Program
from tools.fuzzing import arithmetic, movement, mutation, quantized, scopes
from tools.fuzzing.draft import SAMPLES, Draft, Tensor, Unfit, names_read

Motif = Callable[[Draft, Tensor], Tensor]

_EDGE_SIZES = (0, 1, 70)
_OPSETS = (10, 11, 12, 13, 13, 14, 17, 17, 18, 19, 20, 21, 21, 23)
_FLOAT: Sequence[Motif] = (*arithmetic.SAME_SHAPE, *arithmetic.OTHERS, *movement.ALL, *scopes.ALL)
_INTEGER: Sequence[Motif] = (
    arithmetic.combined, arithmetic.clamps, arithmetic.unary, arithmetic.linear, arithmetic.gemm,
    arithmetic.convolution, arithmetic.convolution, arithmetic.pool, movement.reshapes,
    movement.concats, movement.transposes, quantized.qlinear_conv, quantized.qlinear_elementwise,
)  # fmt: skip

_STYLES: Sequence[tuple[Sequence[Motif], float]] = (
    (_FLOAT, 0),
    (_FLOAT, 0.8),
    ((*_FLOAT, *quantized.LAYERS * 3), 0.2),
    (_INTEGER, 1),
)
"""The motifs to draw from, and the chance that a weight or a result is quantized."""


@dataclass(frozen=True)
class Example:
    draft: Draft
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    options: dict[str, Any]
    keeps_dead_code: bool = True

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        if self.keeps_dead_code:
            return self.draft.nodes
        wanted, given = {one.name for one in self.outputs}, {one.name for one in self.inputs}
        needed = []
        for node in reversed(self.draft.nodes):
            if (wanted - given).intersection(node.output):
                needed.append(node)
                wanted.update(names_read(node))
        return needed[::-1]

    @property
    def model(self) -> onnx.ModelProto:
        outputs = [one.info(shaped=False) for one in self.outputs]
        return self.draft.model(self.nodes, self.inputs, outputs)

    @property
    def samples(self) -> list[dict[str, Array]]:
        return self.draft.samples(self.inputs)

    def at_other_sizes(self, runtime: Runtime) -> list[dict[str, Array]]:
        """Give samples with each open size 0, 1 and large, where the model takes that."""
        open_sizes = {size for one in self.inputs for size in one.shape if isinstance(size, str)}
        found = []
        for name, size in product(sorted(open_sizes), _EDGE_SIZES):
            sample = dict(self.samples[0])
            for one in self.inputs:
                shape = zip(one.shape, one.examples[0].shape, strict=True)
                wanted = [size if stated == name else old for stated, old in shape]
                sample[one.name] = np.resize(one.examples[0], wanted)
            with suppress(RunFailure):
                runtime.run(Program.of(self.model), [sample])
                found.append(sample)
        return found

    def is_valid(self) -> bool:
        try:
            onnx.checker.check_model(self.model, full_check=True)
            self.draft.run(self.model, self.inputs)
        except (Unfit, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            return False
        return bool(self.outputs)


def generate(seed: int, runtime: Runtime, *, from_cases: bool = True) -> Example:
    """Odd seeds grow from the rules' test cases if allowed, and so change when those do."""
    random = Random(seed)
    start = _mutated_case if from_cases and seed % 2 else _fresh_inputs
    while True:
        with suppress(Unfit):
            if (example := _grow(*start(random, runtime))).is_valid():
                return example


def _fresh_inputs(random: Random, runtime: Runtime) -> tuple[Draft, dict[str, Any], int]:
    d = Draft(random, random.choice(_OPSETS), runtime)
    rank = d.one_of(1, 2, 2, 3, 3, 4, 4, 4)
    sizes = [d.one_of(1, 2, 3, 4, 4, 6) for _ in range(rank)]
    growth = [
        d.one_of(0, 0, 1, 2) if axis != (1 if rank == 4 else rank - 1) else 0
        for axis in range(rank)
    ]
    for _ in range(d.one_of(1, 1, 2)):
        shapes = [np.add(sizes, np.multiply(growth, at)) for at in range(SAMPLES)]
        d.add_input(d.fresh("x"), [d.normal(*shape) for shape in shapes])
    return d, {}, random.randint(2, 7)


def _mutated_case(random: Random, runtime: Runtime) -> tuple[Draft, dict[str, Any], int]:
    case = random.choice(mutation.rule_cases())
    d = Draft(random, case.opset if random.random() < 0.7 else random.choice(_OPSETS), runtime)
    mutation.start_from(d, case.model())
    return (
        d,
        {name: case.options[name] for name in case.options.keys() & _KEPT},
        d.one_of(0, 0, 1, 2),
    )


_KEPT = {"float8", "float8_scale", "qlinear"}


def _grow(d: Draft, options: dict[str, Any], motifs_wanted: int) -> Example:
    motifs, d.quantizes = d.random.choice(_STYLES)
    results = d.pool[-1:] if d.nodes else []
    chain = [one for one in d.pool if one.dtype == np.float32]
    if d.quantizes == 1 and not d.nodes:
        chain = [quantized.pair(d, x) for x in chain]
    for _ in range(4 * motifs_wanted if chain else 0):
        before = list(d.pool), list(d.nodes)
        try:
            x = chain[-1] if d.chance(0.8) else d.random.choice(chain)
            y = d.random.choice(motifs)(d, x)
            chain.append(quantized.pair(d, y) if d.chance(d.quantizes) else y)
        except Unfit:
            d.pool, d.nodes = before
            continue
        results.append(chain[-1])
        if len(results) >= motifs_wanted:
            break
    read = {name for node in d.nodes for name in names_read(node)}
    outputs = [one for one in results if one.name not in read]
    outputs += [one for one in d.pool if one not in d.inputs and d.chance(0.04)]
    if not options and d.chance(0.15):
        options = d.one_of({"exact": True}, {"opset": max(d.opset, 21)}, {"float8": "e4m3fn"})
    return Example(d, d.inputs, list(dict.fromkeys(outputs)), options)
