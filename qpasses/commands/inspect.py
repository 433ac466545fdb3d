"""`inspect`: describe a model, and what stands between it and a target. Nothing is written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from qpasses.base.errors import IllegalNodesError
from qpasses.base.options import Options
from qpasses.graph.operators import describe, operator
from qpasses.graph.structure import graphs, walk
from qpasses.model.normalize import to_ir
from qpasses.model.specialize import specialize
from qpasses.model.stored import ModelSource, read
from qpasses.report import blockers, scheme
from qpasses.report.data import Report, census
from qpasses.rewrite.library import Library
from qpasses.rewrite.manager import Blocker, rewrite
from qpasses.rewrite.observer import Change, Observer
from qpasses.rewrite.target import Analysis, Target
from qpasses.runtime.client import Runtime

_NO_TARGET = Target("none", "", stages=[])


def inspected(model: ModelSource, target: str | None, chosen: Options) -> Report:
    library = Library.installed(chosen.rules, lazily=True)
    goal = _NO_TARGET if target is None else library.select(replace(chosen, target=target))
    stored = specialize(read(model), chosen)
    report: Report = {"model": stored.label, "bytes": stored.size}
    with Runtime() as runtime:
        as_it_stands = replace(goal, stages=[]), replace(chosen, opset=None)
        describer = _Describer(report, library.exported(Analysis))
        _, illegal = rewrite(to_ir(stored), *as_it_stands, runtime, [describer])
        if target is not None:
            report |= {"target": goal.name, "blockers": blockers.entries(illegal)}
        if not illegal:
            return report
        lineage = _Lineage(report["blockers"])
        _, remaining = rewrite(to_ir(stored), goal, chosen, runtime, [lineage])
    lineage.annotate(remaining)
    error = _refusal(goal, illegal, is_lowerable=not remaining)
    error.report = report | {"lowerable": not remaining}
    raise error


def _refusal(goal: Target, illegal: list[Blocker], is_lowerable: bool) -> IllegalNodesError:
    advice = f"Run `qpasses optimize --target {goal.name}` on it" if is_lowerable else goal.advice
    first = f"{describe(illegal[0].node)} {illegal[0].objection}"
    others = f" (and {len(illegal) - 1} more)" if illegal[1:] else ""
    return IllegalNodesError(f"target {goal.name}: {first}{others}. {advice}")


class _Describer(Observer):
    def __init__(self, report: Report, analyses: Sequence[Analysis]) -> None:
        self._report, self._analyses = report, analyses

    def started(self, model: ir.Model) -> None:
        graph = model.graph
        tensors = [kind._asdict() | {"count": n} for kind, n in scheme.kinds(graph).most_common()]
        self._report |= census(model, self._analyses) | {
            "scheme": {"styles": scheme.styles(graph), "tensors": tensors},
            "bytes_by_type": _bytes_by_type(graph),
        }
        for analysis in self._analyses:
            self._report |= analysis.details(graph)


def _bytes_by_type(main: ir.Graph) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for graph in graphs(main):
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None:
                sizes[tensor.dtype.name.lower()] += tensor.nbytes
    return dict(sizes.most_common())


class _Lineage(Observer):
    """Follows each illegal node through the rewrites, to the nodes that stand for it at the end."""

    def __init__(self, entries: list[Report]) -> None:
        self._entries = {entry["node"]: entry for entry in entries}
        self._origins: dict[ir.Node, set[str | None]] = {}

    def started(self, model: ir.Model) -> None:
        self._origins = {
            node: {node.name} for node in walk(model.graph) if node.name in self._entries
        }

    def rewriting(self, change: Change) -> None:
        inherited = set().union(*(self._origins.get(node, ()) for node in change.replaced))
        self._origins.update(dict.fromkeys(change.built, inherited))

    def annotate(self, remaining: list[Blocker]) -> None:
        stuck = {
            name: blocker for blocker in remaining for name in self._origins.get(blocker.node, ())
        }
        for name, entry in self._entries.items():
            entry["lowerable"] = name not in stuck
            if name in stuck:
                node, objection, refusal = stuck[name]
                unchanged = (operator(node), objection) == (entry["op"], entry["reason"])
                left = f"it would leave a {operator(node)} that {objection}"
                entry["refusal"] = refusal if unchanged else left
