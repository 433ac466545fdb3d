"""Calibration, selection and the search, apart from any rule."""

import itertools

import numpy as np
import pytest

from qpasses.graph.inference.engine import Inference
from qpasses.metrics.measure import Measure
from qpasses.metrics.outputs import Budget, Distances
from qpasses.model.interface import inferred_view
from qpasses.model.normalize import to_ir
from qpasses.model.stored import read
from qpasses.quantization.calibration import calibrate
from qpasses.quantization.margin import margin
from qpasses.quantization.problem import Choice, Link, Problem, Site, Tap
from qpasses.quantization.sampling import WithPadding
from qpasses.quantization.search import Search
from qpasses.quantization.selection import Selector
from qpasses.quantization.trials import References, Score
from qpasses.runtime.client import Runtime
from qpasses.runtime.copies import program_of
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
    samples = [*gaussian(2500, x=(1, 4, 5)), {"x": np.zeros((0, 4, 5), np.float32)}]
    samples[333]["x"][0, 2, 4] = 50
    model = to_ir(stored)
    with inferred_view(model, Inference()), Runtime() as runtime:
        tap = Tap(model.graph.inputs[0], axis=1, channels=4)
        seen = calibrate(stored, [tap], [], samples, runtime)[0][tap]
    everything = np.concatenate([sample["x"] for sample in samples])
    assert 1024 <= len(seen.rows) <= 2048
    np.testing.assert_array_equal(seen.high, everything.max((0, 2)))
    np.testing.assert_array_equal(seen.peaks[0], samples[333]["x"][0, :, 4])
    assert seen.count == 5


def test_full_texts_are_also_calibrated_on_cut_short_and_padded():
    model = with_weights(
        """g (int64[n, m] input_ids, int64[n, m] attention_mask) => (float[n, m] y) {
          x = Gather(table, input_ids)
          mask = Cast<to = 1>(attention_mask)
          y = Mul(x, mask)
        }""",
        table=(10,),
    )
    text = {"input_ids": np.arange(1, 9)[None], "attention_mask": np.ones((1, 8), np.int64)}
    samples = WithPadding.where_needed([text] * 4, program_of(read(model)))
    assert [sample["attention_mask"].sum() for sample in samples] == [8, 8, 8, 8, 4]
    assert samples[4]["input_ids"].tolist() == [[1, 2, 3, 8, 0, 0, 0, 0]]


def test_the_margin_goes_by_how_the_error_varies_and_not_by_the_signal():
    def shifted(shift):
        return read(
            with_weights(
                f"g (float[2,2] x) => (float[2,2] y) <float c = {{{shift}}}> {{ y = Add(x, c) }}"
            )
        )

    samples = [{"x": np.full((2, 2), size, np.float32)} for size in (0.001, 1, 1, 1)]
    budget = Budget(min_snr=20)
    with Runtime() as runtime:
        original = program_of(shifted(0))
        score = References(original, samples, budget, Measure(), runtime).score(shifted(0.01))
    assert score.spent == pytest.approx(budget.spent(score.distances), rel=1e-3)


def test_a_classifiers_samples_count_for_less_where_neighbours_are_alike():
    rng, harms = np.random.default_rng(0), np.ones(8)
    unrelated = rng.normal(size=(8, 100))
    crops = unrelated[:2].repeat(4, 0) + rng.normal(0, 0.1, (8, 100))
    assert margin(harms, ()) == 1 < margin(harms, [*unrelated]) < 1.3 < 2 < margin(harms, [*crops])


def test_the_search_finds_the_site_whose_probe_was_lucky_and_spends_the_budget_on_the_rest():
    selector = chain(0, conversion=0, length=12)
    problem = selector.problem
    culprit = min(problem.sites, key=lambda site: site.choices[0].cost).choices[0]
    prior = Selector(problem, {**dict.fromkeys(selector.harms, 0.1), culprit: 0.05})

    def score(plan):
        return Score(Distances(), sum(3 if c is culprit else 0.05 for c in plan.values()))

    others = {site: c for site in problem.sites for c in site.choices if c.cost < site.cost}
    others = {site: choice for site, choice in others.items() if choice is not culprit}
    assert problem.gain(next(Search(prior, score).plans())) > 0.8 * problem.gain(others)


def test_the_search_does_not_give_up_on_the_word_of_its_probes():
    choice = Choice("int8", 1, 1, {})
    site = Site(["layer"], 2, [choice], choice)
    search = Search(Selector(Problem([site]), {choice: 2.0}), lambda _: Score(Distances(), 0.5))
    assert next(search.plans()) == {site: choice}
