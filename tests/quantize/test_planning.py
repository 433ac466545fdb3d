"""Calibration, selection and the search, apart from any rule."""

import itertools

import numpy as np
import pytest

from qpasses.inference.engine import Inference
from qpasses.metrics import Distances
from qpasses.model.interface import inferred_view
from qpasses.model.normalize import to_ir
from qpasses.model.stored import read
from qpasses.planning.calibration import calibrate
from qpasses.planning.problem import Choice, Link, Problem, Site, Tap
from qpasses.planning.search import Search
from qpasses.planning.selection import Selector
from qpasses.planning.trials import Score
from qpasses.runtime.client import Runtime
from tests.support.float_networks import gaussian, with_weights


def chain(seed, conversion, length=8):
    rng = np.random.default_rng(seed)
    choices = [Choice("int8", rng.uniform(1, 12), 1, {}, is_linked=True) for _ in range(length)]
    sites = [Site([str(k)], 10, [choice], choice) for k, choice in enumerate(choices)]
    links = [Link(*pair, conversion) for pair in itertools.pairwise([*sites, None])]
    return Selector(Problem(sites, links), {choice: rng.uniform(0, 0.5) for choice in choices})


@pytest.mark.parametrize("seed", range(5))
def test_with_no_harm_the_plan_is_the_cheapest_of_all(seed):
    problem = chain(seed, conversion=3).problem
    selector = Selector(problem, {site.choices[0]: 0.0 for site in problem.sites})
    subsets = (itertools.compress(problem.sites, bits) for bits in np.ndindex(*[2] * 8))
    least = min(problem.cost({site: site.choices[0] for site in some}) for some in subsets)
    assert problem.cost(selector.within(1)) == pytest.approx(least)


def test_spare_budget_is_not_spent_on_a_gain_too_small_to_feel():
    crude, fine = Choice("crude", 100, 1, {}), Choice("fine", 100.1, 1, {})
    site = Site(["layer"], 400, [crude, fine], crude)
    assert Selector(Problem([site]), {crude: 0.9, fine: 0.1}).within(1) == {site: fine}


@pytest.mark.parametrize("surprise", [0.2, 1, 6])
def test_the_search_meets_the_budget_although_harms_do_not_add_up(surprise):
    selector = chain(0, conversion=0.1, length=40)
    search = Search(selector, lambda plan: Score(Distances(), surprise * selector.harm(plan)))
    assert 0.5 < surprise * selector.harm(next(search.plans())) <= 1


def test_statistics_are_bounded_and_miss_no_extreme():
    stored = read(with_weights("g (float[n, 4, m] x) => (float[n, 4, m] y) { y = Neg(x) }"))
    samples = [*gaussian(700, x=(1, 4, 5)), {"x": np.zeros((0, 4, 5), np.float32)}]
    samples[333]["x"][0, 2, 4] = 50
    model = to_ir(stored)
    with inferred_view(model, Inference()), Runtime() as runtime:
        tap = Tap(model.graph.inputs[0], axis=1, channels=4)
        seen = calibrate(stored, [tap], [], samples, runtime)[0][tap]
    everything = np.concatenate([sample["x"] for sample in samples])
    assert 128 <= len(seen.rows) <= 256
    np.testing.assert_array_equal(seen.high, everything.max((0, 2)))
    np.testing.assert_array_equal(seen.peaks[0], samples[333]["x"][0, :, 4])
    assert seen.count == 5
