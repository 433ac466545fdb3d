"""Find the fastest plan that is within the budget on the held-out samples."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import sqrt
from statistics import geometric_mean

from qpasses.base.errors import MismatchError
from qpasses.metrics.outputs import Budget, Distances
from qpasses.quantization.problem import Choice, Plan, Problem, Site
from qpasses.quantization.selection import Selector
from qpasses.quantization.trials import Score

LEAST_GAIN = 1.03
"""An estimated gain below this is within the error of the cost model."""
_NEAR_ENOUGH = 1.015
"""A plan that promises no more than this over the best one is not tried."""
_AIM, _RETREAT = 0.93, 0.8
"""The share of the budget that a plan is chosen for, and its factor when the search is stuck."""
_BOLDER = 1.06
"""With a plan in hand a miss costs only its trial, so the aim moves up to the budget's edge."""
_LONG_SHOT = 3
"""Before it gives up untried, the search runs a plan that seems to spend this much."""
_TRIALS, _SWEEPS = 5, 30
_LEAST_SPENT, _MOST_SPENT = 0.01, 8
"""Beyond these a trial says little: far over the budget, harm grows faster than its sum."""
_LEAST_HARM, _MOST_HARM = 1e-7, 1e9
"""A probe that showed no harm may have been lucky, and a factor cannot correct a zero."""


def worth_probing(problem: Problem, exempt: Collection[str] = ()) -> list[Site]:
    """List the sites that would pay if they did no harm, and have no `exempt` node.

    No plan takes any other.
    """
    if problem.is_compulsory:
        return list(problem.sites)
    harms = {
        choice: _MOST_HARM if site.probe and any(node in exempt for node in site.nodes) else 0.0
        for site in problem.sites
        for choice in site.choices
    }
    plan = Selector(problem, harms).within(1)
    return list(plan) if problem.gain(plan) >= LEAST_GAIN else []


def harms_of(
    problem: Problem, probed: Mapping[Site, Distances], budget: Budget
) -> dict[Choice, float]:
    """Scale the measured harm of each site's probe by each choice's own error."""
    harms = {}
    for site in problem.sites:
        if site.probe and (site not in probed or is_unreached(site, probed)):
            measured = _MOST_HARM
        elif site.probe:
            measured = min(max(budget.spent(probed[site]), _LEAST_HARM), _MOST_HARM)
        else:
            measured = 0.0
        for choice in site.choices:
            harms[choice] = measured * relative_error(site, choice)
    return harms


def is_unreached(site: Site, probed: Mapping[Site, Distances]) -> bool:
    return not site.is_observed and not any(output.noise for output in probed[site])


def relative_error(site: Site, choice: Choice) -> float:
    return choice.error / site.probe.error if site.probe and site.probe.error else 1.0


@dataclass
class Search:
    """Harms only about add up, so each trial corrects those from which the next plan is chosen."""

    prior: Selector
    score: Callable[[Plan], Score]
    tried: list[tuple[Plan, Score]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.selector = self.prior
        """With the harms as the trials have corrected them."""

    def plans(self) -> Iterator[Plan]:
        """Yield plans that met the budget, the fastest first, then ever more careful ones."""
        limit = _AIM
        while plan := self._fastest(limit):
            yield plan
            # The caller found it over the budget after all.
            self.tried = [
                (other, replace(score, spent=1 / _AIM) if other is plan else score)
                for other, score in self.tried
            ]
            self._correct()
            limit *= _RETREAT

    def compulsory(self, budget: Budget) -> Iterator[Plan]:
        """Yield the only plan that the target can run, or raise MismatchError if it misses."""
        plan = {site: site.choices[0] for site in self.selector.problem.sites}
        self.tried.append((plan, score := self.score(plan)))
        if misses := budget.misses(score.distances):
            raise MismatchError(
                f"this target needs every layer quantized, and then {misses[0]}; loosen the budget"
            )
        yield plan

    def _fastest(self, limit: float) -> Plan:
        gain = self.prior.problem.gain
        while True:
            passed = (plan for plan, score in self.tried if score.spent <= 1)
            best: Plan = max(passed, key=gain, default={})
            if best and len(self.tried) >= _TRIALS:
                return best
            plan = self.selector.within(limit * _BOLDER if best else limit)
            if not self.tried and gain(plan) < LEAST_GAIN:  # The probes may have been unlucky.
                plan = self.selector.within(_LONG_SHOT)
            if gain(plan) < max(LEAST_GAIN, gain(best) * _NEAR_ENOUGH):
                return best
            if all(plan != other for other, _ in self.tried):
                self.tried.append((plan, self.score(plan)))
                self._correct()
                limit *= _RETREAT ** max(len(self.tried) - _TRIALS + 1, 0)
            elif harm := self.selector.harm(plan):
                limit = harm * _RETREAT
            else:
                return best

    def _correct(self) -> None:
        """Scale the harms until each trial's add up to what it spent.

        This is iterative proportional fitting. What a plan that failed has over one that passed
        takes the blame, and the rest is cleared.
        """
        prior = self.prior
        known = [
            (plan, min(max(score.spent, _LEAST_SPENT), _MOST_SPENT))
            for plan, score in self.tried
            if prior.harm(plan)
        ]
        common = geometric_mean([spent / prior.harm(plan) for plan, spent in known] or [1])
        harms = {choice: harm * common for choice, harm in prior.harms.items()}
        for plan, spent in known * _SWEEPS:
            factor = spent / sum(harms[choice] for choice in plan.values())
            for site, chosen in plan.items():
                for choice in site.choices:  # The fault may be the layer's, or only its form's.
                    harms[choice] *= factor if choice is chosen else sqrt(factor)
        self.selector = Selector(prior.problem, harms)
