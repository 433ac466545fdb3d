"""What a rules package tells `quantize`: which layers could change, to what, and at what cost."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import fsum, prod
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from qpasses.base.arrays import Array
from qpasses.base.options import Option, Options
from qpasses.quantization.estimates import Estimate, on_cpu
from qpasses.rewrite.steps import Rule
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Kernel

PLAN = Option("plan", "what each lossy rule is to build, by the value it replaces", commands=())

Recipes: TypeAlias = Mapping[str, object]
"""The value of `PLAN`. Only the rules look inside a recipe."""


def name_of_result(node: ir.Node) -> str:
    """Give the name under which a plan has the node's recipe."""
    return next((value.name for value in node.outputs if value.name), "")


class Tap(NamedTuple):
    """A float tensor to observe, as rows with one column for each channel."""

    value: ir.Value
    axis: int
    channels: int


@dataclass(frozen=True)
class Statistics:
    """What calibration saw of a tap. Its size does not grow with the number of samples."""

    rows: Array
    """A selection that is spread evenly over the samples."""
    peaks: Array
    """The row of each run that spans the most, or of those the longest."""
    low: Array
    high: Array
    """The extremes of each channel over every row."""
    count: float
    """The mean number of rows in a run."""
    earlier: Statistics | None = None
    """The same for the earlier samples alone, whose rows come first. A fit to these can be tried
    on the others, to see how it fares on inputs that it has not seen."""

    @cached_property
    def mean(self) -> Array:
        return np.asarray(self.rows.mean(0))

    @cached_property
    def deviation(self) -> Array:
        return np.asarray(self.rows.std(0))


@dataclass(frozen=True)
class Observations:
    statistics: Mapping[Tap, Statistics]
    """Leaves out the taps that no sample reached."""
    shapes: Mapping[ir.Value, Sequence[int]]
    """Of the main graph's float values in the first sample."""
    is_decoder: bool
    """The model gives logits and keeps a cache, so it also runs a token at a time."""
    runtime: Runtime
    kernels: tuple[Sequence[Kernel], Sequence[Kernel]] = (), ()
    """What the original runs for the first sample, and what the prepared model does."""

    @cached_property
    def sizes(self) -> Mapping[ir.Value, int]:
        return {value: prod(shape) for value, shape in self.shapes.items()}


@dataclass(frozen=True, eq=False)
class Choice:
    form: str
    cost: float
    """Estimated nanoseconds, or whatever else the planner minimizes."""
    error: float
    """At the site itself. Only the ratios within one site matter."""
    recipes: Recipes
    is_linked: bool = False
    """It reads and writes codes, so a `Link` to a site that does too is free."""


@dataclass(frozen=True, eq=False)
class Site:
    """Nodes that change form together, such as the matmuls that read one tensor."""

    nodes: Sequence[str]
    cost: float
    """As it stands."""
    choices: Sequence[Choice]
    probe: Choice | None
    """The choice whose harm is measured; that of the others follows. None if it adds no error."""
    is_observed: bool = True
    """Calibration saw it run. If not, and its probe changes nothing, it cannot be judged."""


def merged(sites: Sequence[Site]) -> Site:
    """Make one site of several, which take their first choices together or not at all."""
    firsts = [site.choices[0] for site in sites]
    recipes = {name: recipe for first in firsts for name, recipe in first.recipes.items()}
    choice = Choice(firsts[0].form, sum(first.cost for first in firsts), 1, recipes)
    nodes = [node for site in sites for node in site.nodes]
    return Site(nodes, sum(site.cost for site in sites), [choice], choice)


def in_groups(sites: Iterable[Site | None], size: int = 6) -> list[Site]:
    """Merge sites that each matter too little to be worth a probe of their own."""
    found = list(filter(None, sites))
    return [merged(found[start : start + size]) for start in range(0, len(found), size)]


class Link(NamedTuple):
    """A conversion that is paid if just one of two sites is linked. None is a float node."""

    first: Site
    second: Site | None
    cost: float


Plan: TypeAlias = Mapping[Site, Choice]
"""A site that it leaves out stays as it is."""


@dataclass(frozen=True)
class Problem:
    sites: Sequence[Site]
    links: Sequence[Link] = ()
    other_cost: float = 0.0
    """Of the nodes that belong to no site."""
    is_timed: bool = True
    """The costs are times on the target, and not sizes."""
    is_compulsory: bool = False
    """The target cannot run the model as it stands, so the one site must take its one choice."""
    saved: float = 0.0
    """How much more the original costs than the prepared model."""

    def cost(self, plan: Plan) -> float:
        return fsum(self._costs(plan))

    def gain(self, plan: Plan) -> float:
        """Give how many times less the plan costs than the model as it stands.

        A plan that is slower on some kind of CPU is judged by that one.
        """
        if not plan:
            return 1.0
        least = min(self.speedups(plan).values(), default=1)
        return least if least < 1 else self.cost({}) / self.cost(plan)

    def speedups(self, plan: Plan, over_original: bool = False) -> dict[str, float]:
        """Estimate how many times quicker the plan is on each kind of CPU that has rates."""
        before, after = sum(self._costs({})) + over_original * self.saved, sum(self._costs(plan))
        cpus = before.by_cpu if isinstance(before, Estimate) and self.is_timed and after else ()
        return {cpu: on_cpu(before, cpu) / on_cpu(after, cpu) for cpu in cpus}

    def _costs(self, plan: Plan) -> Iterator[float]:
        linked = {site for site, choice in plan.items() if choice.is_linked}
        yield self.other_cost
        yield from (plan[site].cost if site in plan else site.cost for site in self.sites)
        yield from (link.cost for link in self.links if (link[0] in linked) != (link[1] in linked))


def recipes_of(plan: Plan) -> Recipes:
    return {name: recipe for choice in plan.values() for name, recipe in choice.recipes.items()}


class Planner(ABC):
    """Quantization for some targets."""

    targets: Sequence[str]
    preparation: str
    """The target that cleans the float model first."""
    opset: int
    """The least that the rules need."""
    backend: str = "onnxruntime"
    """The runtime on which the error of a plan is judged."""
    preparation_options: Mapping[str, object]
    """Options of rules, by name, that hold while the float model is cleaned."""
    final_options: Mapping[str, object]
    """Those that hold while the quantized model is rewritten for the target."""

    @property
    @abstractmethod
    def rules(self) -> Sequence[Rule]:
        """The lossy rules that carry a plan out."""

    @abstractmethod
    def taps(self, model: ir.Model, options: Options) -> Sequence[Tap]:
        """List the values to observe. The model has its inferred facts."""

    @abstractmethod
    def problem(self, model: ir.Model, options: Options, seen: Observations) -> Problem:
        """Weigh the forms that each layer could take."""


class Planners(tuple[Planner, ...]):
    """What a rules package exports, to offer its targets to `quantize`."""
