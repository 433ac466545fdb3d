"""The cheapest plan for a given harm, where the harm of a plan is the sum of its choices'."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qpasses.quantization.problem import Choice, Plan, Problem, Site

_SPARE_COST = 0.03
"""The whole budget is worth this share of the cost, so a gain too small to feel is not taken."""
_PRICE_RANGE, _BISECTIONS, _CURVE_POINTS = 1e6, 14, 16
_CUT_UNITS = 1e9


@dataclass(frozen=True)
class Selector:
    """Puts a price on harm, and minimizes cost plus price times harm. A higher price harms less."""

    problem: Problem
    harms: Mapping[Choice, float]
    """As shares of the budget."""

    def harm(self, plan: Plan) -> float:
        return sum(self.harms[choice] for choice in plan.values())

    def within(self, limit: float) -> Plan:
        """Find the cheapest plan whose harm is at most `limit`."""
        low, high = self._least_price, self._least_price * _PRICE_RANGE
        if self.harm(plan := self._at(low)) <= limit:
            return plan
        plan = {}
        for _ in range(_BISECTIONS):
            middle = (low * high) ** 0.5
            if self.harm(tried := self._at(middle)) <= limit:
                plan, high = tried, middle
            else:
                low = middle
        return self._topped_up(plan, limit)

    def curve(self) -> list[Plan]:
        """List plans from the cheapest to the most accurate."""
        prices = self._least_price * np.geomspace(1, _PRICE_RANGE**0.67, _CURVE_POINTS)
        return list({tuple(plan.values()): plan for plan in map(self._at, prices) if plan}.values())

    @cached_property
    def cheapest(self) -> Plan:
        """The plan for which harm is no object."""
        return self._at(0)

    @cached_property
    def _least_price(self) -> float:
        return _SPARE_COST * self.problem.cost(self.cheapest)

    def _at(self, price: float) -> Plan:
        apart: dict[Site, tuple[float, Choice | None]] = {}
        linked: dict[Site, tuple[float, Choice | None]] = {}
        for site in self.problem.sites:
            apart[site] = site.cost, None
            for choice in site.choices:
                best = linked if choice.is_linked else apart
                total = choice.cost + price * self.harms[choice]
                if site not in best or total < best[site][0]:
                    best[site] = total, choice
        savings = {site: apart[site][0] - total for site, (total, _) in linked.items()}
        chosen = apart | {site: linked[site] for site in self._worth_linking(savings)}
        return {site: choice for site, (_, choice) in chosen.items() if choice}

    def _worth_linking(self, savings: Mapping[Site, float]) -> list[Site]:
        """Weigh savings against conversions. That is a minimum cut, so the answer is exact."""
        if not savings:
            return []
        import networkx as nx

        numbers = {site: number for number, site in enumerate(savings)}
        codes, floats, unit = -1, -2, _CUT_UNITS / self.problem.cost({})
        graph: nx.Graph[int] = nx.Graph()
        graph.add_nodes_from([codes, floats, *numbers.values()])

        def tie(first: int, second: int, cost: float) -> None:
            before = graph.get_edge_data(first, second, {"capacity": 0})["capacity"]
            if first != second:
                graph.add_edge(first, second, capacity=before + round(min(cost * unit, 1e18)))

        for site, saving in savings.items():
            tie(numbers[site], codes if saving > 0 else floats, abs(saving))
        for first, second, cost in self.problem.links:
            tie(numbers.get(first, floats), numbers.get(second, floats) if second else floats, cost)
        _, (_, in_codes) = nx.minimum_cut(graph, floats, codes)
        return [site for site, number in numbers.items() if number in in_codes]

    def _topped_up(self, plan: Plan, limit: float) -> Plan:
        """Spend what a price leaves over, since the next step along the curve may be a long one."""
        changes = [(site, choice) for site in self.problem.sites for choice in site.choices]
        worth = self.problem.cost(plan) + self._least_price * self.harm(plan)
        for site, choice in sorted(changes, key=lambda change: change[1].cost - change[0].cost):
            if (harm := self.harm(tried := {**plan, site: choice})) > limit:
                continue
            if (total := self.problem.cost(tried) + self._least_price * harm) < worth:
                plan, worth = tried, total
        return plan
