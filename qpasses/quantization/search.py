"""Find the fastest plan that is within the budget on the held-out samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from math import inf

from qpasses.base.errors import MismatchError
from qpasses.metrics.outputs import Budget, Distances
from qpasses.quantization.problem import Choice, Plan, Problem, Site
from qpasses.quantization.selection import Selector
from qpasses.quantization.trials import Score

LEAST_GAIN = 1.03
"""An estimated gain below this is within the error of the cost model."""
_NEAR_ENOUGH = 1.015
"""A plan that promises no more than this over the best one is not tried."""
_AIM, _REFINEMENTS, _MOST_HARM = 0.93, 4, 1e9


def worth_probing(problem: Problem) -> list[Site]:
    """List the sites that would pay if they did no harm. No plan takes any other."""
    if problem.is_compulsory:
        return list(problem.sites)
    harmless = {choice: 0.0 for site in problem.sites for choice in site.choices}
    plan = Selector(problem, harmless).cheapest
    return list(plan) if problem.gain(plan) >= LEAST_GAIN else []


def harms_of(
    problem: Problem, probed: Mapping[Site, Distances], budget: Budget
) -> dict[Choice, float]:
    """Scale the measured harm of each site's probe by each choice's own error."""
    harms = {}
    for site in problem.sites:
        if site.probe and (site not in probed or is_unreached(site, probed)):
            measured = _MOST_HARM
        else:
            measured = min(budget.spent(probed[site]), _MOST_HARM) if site.probe else 0.0
        for choice in site.choices:
            harms[choice] = measured * relative_error(site, choice)
    return harms


def is_unreached(site: Site, probed: Mapping[Site, Distances]) -> bool:
    return not site.is_observed and not any(output.noise for output in probed[site])


def relative_error(site: Site, choice: Choice) -> float:
    return choice.error / site.probe.error if site.probe and site.probe.error else 1.0


@dataclass
class Search:
    """Harms only about add up, so each trial corrects the limit from which the next is chosen."""

    selector: Selector
    score: Callable[[Plan], Score]
    tried: list[tuple[Plan, Score]] = field(default_factory=list)

    def plans(self) -> Iterator[Plan]:
        """Yield plans that met the budget, the fastest first, then ever more careful ones."""
        ceiling = inf
        while plan := self._best_below(ceiling):
            yield plan
            ceiling = self.selector.harm(plan) * _AIM**3
            if not ceiling:
                return

    def compulsory(self, budget: Budget) -> Iterator[Plan]:
        """Yield the only plan that the target can run, or raise MismatchError if it misses."""
        plan = {site: site.choices[0] for site in self.selector.problem.sites}
        self.tried.append((plan, score := self.score(plan)))
        if misses := budget.misses(score.distances):
            raise MismatchError(
                f"this target needs every layer quantized, and then {misses[0]}; loosen the budget"
            )
        yield plan

    def _best_below(self, ceiling: float) -> Plan:
        gain, limit, trials = self.selector.problem.gain, min(_AIM, ceiling), 0
        best: Plan = {}
        while not best or trials < _REFINEMENTS:
            plan = self.selector.within(limit)
            if gain(plan) < max(LEAST_GAIN, gain(best) * _NEAR_ENOUGH):
                break
            harm, score = self.selector.harm(plan), self.score(plan)
            self.tried.append((plan, score))
            trials += 1
            if score.spent <= 1:
                best = plan
            elif not harm:
                break
            else:
                ceiling = harm * _AIM ** (1 if trials < _REFINEMENTS else trials)
            corrected = harm * _AIM / score.spent if score.spent else inf
            if score.spent > 1:  # Far over the budget, harm grows faster than its sum.
                corrected = max(corrected, harm / 8, (self.selector.harm(best) * harm) ** 0.5)
            limit = min(corrected, ceiling)
        return best
