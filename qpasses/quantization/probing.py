"""Measure how far the outputs move when one site alone is quantized.

One model holds every site both ways, and an extra input picks among them. It runs in stages, so
that what comes before a site is computed once for all, and few weights are in memory at a time.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from itertools import pairwise
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from qpasses.base import progress
from qpasses.base.threads import in_pairs
from qpasses.metrics.measure import Measure
from qpasses.metrics.outputs import Distances
from qpasses.model.normalize import to_ir
from qpasses.model.shelved import Shelved
from qpasses.model.stored import StoredModel
from qpasses.quantization.problem import Site, name_of_result, recipes_of
from qpasses.quantization.trials import Rewriter
from qpasses.rewrite.builder import Builder
from qpasses.rewrite.steps import Rule
from qpasses.runtime import tensors
from qpasses.runtime.client import Mode, Runtime
from qpasses.runtime.draws import with_fixed_draws
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Node, Program
from qpasses.runtime.session import Session

_SELECTOR, _NO_SITE = "qpasses.probed_site", -1
_LEAST_STAGES, _STAGE_BYTES = 4, 1 << 28


def probe(
    rewriter: Rewriter,
    sites: Sequence[Site],
    samples: Sequence[Sample],
    outputs: Collection[str],
    measure: Measure,
) -> dict[Site, Distances]:
    """Give the distance from the prepared model with each site alone in its probed form."""
    found = {site: measure.distances() for site in sites if site.probe}
    if not found:
        return found
    sites = list(found)
    numbers = {name: k for k, site in enumerate(sites) if site.probe for name in site.probe.recipes}
    model = _switchable(rewriter, sites, numbers)
    program = with_fixed_draws(Program.of(model.proto, model.folder))
    program = program.freezing(program.defaults.keys() - samples[0].keys())
    stages = list(
        _stages(program, outputs, numbers, max(_LEAST_STAGES, model.size // _STAGE_BYTES))
    )
    probes = [_Probes(sample) for sample in samples]
    for stage in progress.counted(stages, "weighing layers"):
        with stage.session([{**p.sample, **p.plain} for p in probes], rewriter.runtime) as session:
            for own in probes:
                for number, state in own.advance(stage, session):
                    if stage is stages[-1]:
                        found[sites[number]].add(own.plain, state)
                    else:
                        own.states[number] = Shelved(state)
    return found


@dataclass
class _Probes:
    """How far one sample has come: with no site quantized, and with each that it has met."""

    sample: Sample
    plain: Sample = field(default_factory=dict)
    states: dict[int, Shelved[Sample]] = field(default_factory=dict)

    def advance(self, stage: _Stage, session: Session) -> Iterator[tuple[int, Sample]]:
        before, self.plain = self.plain, stage.run(session, self.sample, self.plain, _NO_SITE)

        def run(site: int) -> tuple[int, Sample]:
            state = self.states.pop(site).fetch() if site in self.states else before
            return site, stage.run(session, self.sample, state, site)

        return in_pairs(run, sorted(self.states.keys() | stage.sites))


@dataclass(frozen=True)
class _Stage:
    program: Program
    nodes: Sequence[Node]
    fed: Collection[str]
    kept: Sequence[str]
    """What later stages read, and the outputs so far."""
    sites: set[int]

    def session(self, examples: Sequence[Sample], runtime: Runtime) -> Session:
        types = {
            name: self.program.inputs.get(name) or _ranked([example[name] for example in examples])
            for name in self.fed
        }
        written = {name for node in self.nodes for name in node.writes}
        piece = self.program.piece(self.nodes, types, [n for n in self.kept if n in written])
        return runtime.load(Program.of(piece, self.program.folder, self.program), Mode.DEPLOYED)

    def run(self, session: Session, sample: Sample, state: Sample, site: int) -> dict[str, Any]:
        values = {**sample, **state, _SELECTOR: np.array(site, np.int64)}
        values |= session.run(values)
        return {name: values[name] for name in self.kept}


def _ranked(examples: Sequence[Any]) -> onnx.TypeProto:
    """Declare a rank, which a Scan needs, but no size, since a quantized site may change those."""
    declared = tensors.type_of(examples, shaped=True)
    for size in declared.tensor_type.shape.dim:
        size.Clear()
    return declared


def _stages(
    program: Program, outputs: Collection[str], numbers: dict[str, int], count: int
) -> Iterator[_Stage]:
    """Cut the nodes into runs that have about as many sites each."""
    nodes = [node for node in program.ancestry(outputs) if node.writes[0] not in program.static]
    switches = [at for at, node in enumerate(nodes) if _SELECTOR in node.reads]
    cuts = sorted({0, *switches[:: -(-len(switches) // count) or 1][1:], len(nodes)})
    for start, end in pairwise(cuts):
        own, later = nodes[start:end], {name for node in nodes[end:] for name in node.reads}
        written = (name for node in nodes[:end] for name in node.writes)
        kept = [name for name in written if name in later or name in outputs]
        # A site begins where the selector is tested, which may be a stage before its If.
        tests = [node for node in own if _SELECTOR in node.reads]
        tests += [reader for test in tests for reader in program.readers.get(test.writes[0], ())]
        sites = {numbers[name] for node in tests for name in node.all_writes() if name in numbers}
        yield _Stage(program, own, program.leaves(own), kept, sites)


def _switchable(rewriter: Rewriter, sites: Sequence[Site], numbers: dict[str, int]) -> StoredModel:
    model = to_ir(rewriter.prepared)
    selector = ir.val(_SELECTOR, ir.DataType.INT64, [])
    model.graph.inputs.append(selector)
    waiting = dict(numbers)
    rules = [_switched(rule, selector, waiting) for rule in rewriter.rules]
    recipes = recipes_of({site: site.probe for site in sites if site.probe})
    return replace(rewriter, rules=rules).rewritten(model, recipes)


def _switched(rule: Rule, selector: ir.Value, numbers: dict[str, int]) -> Rule:
    @wraps(rule.function)
    def function(b: Builder, **arguments: Any) -> Sequence[ir.Value]:
        def lossy() -> list[ir.Value]:
            built = rule.function(b, **arguments)
            return [b.Identity(v) for v in ([built] if isinstance(built, ir.Value) else built)]

        quantized = b.subgraph(lossy, closed=True)
        b.like_root(*b.root.inputs)
        plain = b.nodes[-1].outputs[: len(quantized.outputs)]
        untouched = b.subgraph(lambda: [b.Identity(value) for value in plain])
        is_probed = b.Equal(selector, numbers.pop(name_of_result(b.root)))
        return b.multi("If", len(plain), is_probed, then_branch=quantized, else_branch=untouched)

    return replace(rule, function=function)
