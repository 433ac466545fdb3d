"""The report's account of a plan: its layers, its forms, and the plans that it beat."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from math import log10
from typing import Any

from qpasses.metrics.outputs import Budget, Distances
from qpasses.quantization.problem import Plan, Site
from qpasses.quantization.search import LEAST_GAIN, Search, is_unreached, relative_error
from qpasses.quantization.selection import Selector

_FLOAT = "float"


def account(
    plan: Plan, search: Search, probed: Mapping[Site, Distances], budget: Budget
) -> dict[str, Any]:
    """Give the report's `layers`, `forms` and `frontier`."""
    selector, problem = search.selector, search.selector.problem
    layers = [
        {"node": node, "form": choice.form, **_alone(probed[site], relative_error(site, choice))}
        for site, choice in sorted(plan.items(), key=lambda pair: -selector.harms[pair[1]])
        if site.probe
        for node in site.nodes
    ]
    forms = Counter(layer["form"] for layer in layers)
    left = (site for site in problem.sites if site.probe and site not in plan)
    forms[_FLOAT] = sum(len(site.nodes) for site in left)
    return {"layers": layers, "forms": dict(+forms), "frontier": _frontier(plan, search, budget)}


def remarks(plan: Plan, selector: Selector, probed: Mapping[Site, Distances]) -> Iterator[str]:
    """Say why layers stay in float, where the budget alone is not the reason."""
    problem = selector.problem
    if idle := [node for site in probed if is_unreached(site, probed) for node in site.nodes]:
        yield f"No sample reaches {len(idle)} of the layers, such as {idle[0]!r}; they stay float."
    if plan:
        return
    if not problem.sites:
        yield "Nothing was quantized: no float32 layer is large enough to gain."
    elif problem.gain(selector.cheapest) < LEAST_GAIN:
        yield "Nothing was quantized: the model would be no quicker than it is in float."
    else:
        yield "Nothing was quantized: no plan that pays is within the budget."


def _alone(probed: Distances, ratio: float) -> dict[str, float]:
    figures = {"snr_db": probed.snr_db - 10 * log10(max(ratio, 1e-9))}
    return figures if probed.kl is None else figures | {"kl": probed.kl * ratio}


def _frontier(chosen: Plan, search: Search, budget: Budget) -> list[dict[str, Any]]:
    """List the plans that were run, and estimates for others, scaled to agree with the last run."""
    selector, problem = search.selector, search.selector.problem
    points, correction = [], 1.0
    for plan, score in search.tried:
        figures = {"snr_db": score.distances.snr_db, "kl": score.distances.kl}
        points.append((plan, {k: v for k, v in figures.items() if v is not None}, True))
        if selector.harm(plan) and 0 < (spent := budget.spent(score.distances)) < 1e9:
            correction = spent / selector.harm(plan)
    for plan in selector.curve():
        if all(plan != other for other, _ in search.tried):
            points.append((plan, _at_share(budget, selector.harm(plan) * correction), False))
    key = "speedup" if problem.is_timed else "shrinkage"
    return [
        {key: problem.gain(plan), **figures, "measured": measured, "chosen": plan is chosen}
        for plan, figures, measured in sorted(points, key=lambda point: problem.gain(point[0]))
    ]


def _at_share(budget: Budget, share: float) -> dict[str, float]:
    if budget.max_kl is not None:
        return {"kl": budget.max_kl * share}
    return {"snr_db": (budget.min_snr or 0) - 10 * log10(max(share, 1e-9))}
