"""The report's account of a plan: its layers, what stayed float, and the plans that it beat."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from math import log10
from typing import Any

from qpasses.metrics.outputs import Budget, Distances
from qpasses.ops import Trait
from qpasses.quantization.problem import Plan, Site
from qpasses.quantization.search import LEAST_GAIN, Search, is_unreached, relative_error
from qpasses.runtime.program import Program

_FLOAT = "float"
_UNREACHED, _OVERRIDABLE = "reached by no sample", "the weight is an input"
_SAFER = 0.5
"""The next safer plan does this share of the harm, which is 3 dB."""


@dataclass(frozen=True)
class Account:
    plan: Plan
    search: Search
    probed: Mapping[Site, Distances]
    budget: Budget
    prepared: Program
    exempt: Mapping[str, str]
    """Why each of some nodes was not considered."""

    def to_report(self, distances: Distances) -> dict[str, Any]:
        """Give the report's `layers`, `forms`, `frontier` and `plan`."""
        harms, sites = self.search.prior.harms, self.search.prior.problem.sites
        layers = [
            {"node": node, "form": choice.form}
            | _alone(self.probed[site], relative_error(site, choice))
            for site, choice in sorted(self.plan.items(), key=lambda pair: -harms[pair[1]])
            if site.probe
            for node in site.nodes
        ]
        forms = Counter(layer["form"] for layer in layers)
        forms[_FLOAT] = sum(len(s.nodes) for s in sites if s.probe and s not in self.plan)
        summary = self._gain(self.plan) | {"float": self._left_in_float()}
        binding = self.budget.charges(distances)[0]
        summary |= {"spent": min(binding.share, 1e9), "bound_by": binding.output}
        if harm := self.search.selector.harm(self.plan):
            summary["safer"] = self._gain(self.search.selector.within(_SAFER * harm))
        return {
            "layers": layers,
            "forms": dict(+forms),
            "frontier": self._frontier(),
            "estimated_speedup": self.search.prior.problem.speedups(self.plan, over_original=True),
            "plan": summary,
        }

    def remarks(self) -> Iterator[str]:
        """Say what the user can do about layers in float, and why nothing was quantized."""
        left, selector = self._left_in_float(), self.search.prior
        if idle := left.get(_UNREACHED):
            yield (
                f"No sample reaches {len(idle)} of the layers, such as {idle[0]!r}; "
                "they stay float."
            )
        if fed := left.get(_OVERRIDABLE):
            yield (
                f"The weights of {len(fed)} of the layers, such as {fed[0]!r}, are inputs that a "
                "caller may override; --freeze-initializers lets them be quantized."
            )
        if self.plan:
            return
        if not selector.problem.sites:
            yield from (
                [] if fed else ["Nothing was quantized: no layer has a form that would gain."]
            )
        elif selector.problem.gain(selector.cheapest) < LEAST_GAIN:
            yield "Nothing was quantized: the model would be no quicker than it is in float."
        else:
            yield "Nothing was quantized: no plan that pays is within the budget."

    def _left_in_float(self) -> dict[str, list[str]]:
        """List the nodes that stay as they are, by reason."""
        sites, left = self.search.prior.problem.sites, defaultdict[str, list[str]](list)
        for site in (site for site in sites if site.probe and site not in self.plan):
            left[self._reason(site)] += site.nodes
        considered = {node for site in sites for node in site.nodes}
        for name, reason in _unconsidered(self.prepared, considered):
            left[self.exempt.get(name, reason)].append(name)
        return dict(sorted(left.items(), key=lambda pair: -len(pair[1])))

    def _reason(self, site: Site) -> str:
        if reason := next(filter(None, map(self.exempt.get, site.nodes)), None):
            return reason
        if site not in self.probed:
            return "no gain on this target"
        if is_unreached(site, self.probed):
            return _UNREACHED
        return "too much error for the gain"

    def _gain(self, plan: Plan) -> dict[str, Any]:
        problem = self.search.prior.problem
        return {"speedup" if problem.is_timed else "shrinkage": problem.gain(plan)}

    def _frontier(self) -> list[dict[str, Any]]:
        """List the plans that were run, and estimates for others, scaled to agree with a run."""
        selector, tried, budget = self.search.selector, self.search.tried, self.budget
        points, correction = [], 1.0
        for plan, score in sorted(tried, key=lambda trial: trial[0] is self.plan):
            figures = {"snr_db": score.distances.snr_db, "kl": score.distances.kl}
            points.append((plan, {k: v for k, v in figures.items() if v is not None}, True))
            if selector.harm(plan) and 0 < (share := _share_of(budget, score.distances)) < 1e9:
                correction = share / selector.harm(plan)
        for plan in selector.curve():
            if all(plan != other for other, _ in tried):
                points.append((plan, _at_share(budget, selector.harm(plan) * correction), False))
        return [
            self._gain(plan) | figures | {"measured": measured, "chosen": plan is self.plan}
            for plan, figures, measured in sorted(points, key=lambda p: selector.problem.gain(p[0]))
        ]


def _unconsidered(prepared: Program, considered: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield the layers with float weights for which the target offered no form, and why."""
    overridable = set(prepared.defaults)
    for node in prepared.nodes:  # A weight may be transposed or cast on its way.
        if (varying := set(node.reads) - prepared.static) and varying <= overridable:
            overridable.update(node.writes)
    for program in prepared.nested:
        for node in (node for node in program.nodes if node.is_layer):
            if node.proto.name in considered or node.definition.has(
                Trait.INTEGER | Trait.QUANTIZES_INPUT
            ):
                continue
            if not overridable.isdisjoint(node.inputs[:2]):
                yield node.proto.name, _OVERRIDABLE
            elif not program.static.isdisjoint(node.inputs[:2]):
                yield node.proto.name, "too small, or of a kind that the target has no form for"


def _alone(probed: Distances, ratio: float) -> dict[str, float]:
    figures = {"snr_db": probed.snr_db - 10 * log10(max(ratio, 1e-9))}
    return figures if probed.kl is None else figures | {"kl": probed.kl * ratio}


def _share_of(budget: Budget, distances: Distances) -> float:
    """Give the share of the budget that the frontier's plain figure stands for."""
    if budget.max_kl:
        return (distances.kl or 0) / budget.max_kl
    return float(10 ** (((budget.min_snr or 0) - distances.snr_db) / 10))


def _at_share(budget: Budget, share: float) -> dict[str, float]:
    if budget.max_kl is not None:
        return {"kl": budget.max_kl * share}
    return {"snr_db": (budget.min_snr or 0) - 10 * log10(max(share, 1e-9))}
