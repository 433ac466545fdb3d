"""Ranges, conditioning and rounding, in numpy."""

import numpy as np
import pytest

from qpasses.quantization.problem import Statistics
from qpasses_rules.quantize.conditioning import Conditioner, Conditioning
from qpasses_rules.quantize.grids import Grid
from qpasses_rules.quantize.recipes import Quantizer
from qpasses_rules.quantize.schemes import StaticInt8
from qpasses_rules.quantize.statements import stated_bias
from qpasses_rules.quantize.weights import hessian_factors, in_blocks, per_column


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def seen(rows):
    return Statistics(rows, rows[:4], rows.min(0), rows.max(0), len(rows))


@pytest.mark.parametrize("kind", Conditioning)
def test_the_weight_undoes_the_conditioning(kind):
    x, weight = normal(0, 200, 96) * np.exp(normal(1, 96)) + 3, normal(2, 96, 8)
    conditioner = Conditioner.fit(kind, seen(x), weight)
    shifted = 0 if conditioner.shift is None else conditioner.shift @ weight
    product = conditioner.activation(x) @ conditioner.weight(weight) + shifted
    np.testing.assert_allclose(product, x @ weight, atol=1e-3)
    np.testing.assert_allclose(
        conditioner.original_columns(conditioner.weight(weight).T), weight.T, atol=1e-5
    )


def test_a_channel_that_was_silent_gets_no_huge_factor():
    x = normal(0, 200, 32)
    x[:, 5] = 0
    factors = Conditioner.fit(Conditioning.SMOOTHED, seen(x), normal(1, 32, 8)).factors
    assert factors[5] > 0.3


def test_no_pair_of_products_overflows_16_bits():
    weight = np.sign(normal(0, 64, 16)) * (1 + normal(1, 64, 16) / 50)

    def worst_pair(rounded):
        codes = rounded.codes.astype(int)
        return np.abs(255 * (codes[::2] + codes[1::2])).max()

    assert worst_pair(per_column(weight)) > 2**15
    for hessian in (None, hessian_factors(normal(2, 400, 8) @ normal(3, 8, 64))):
        assert 2**15 - 512 < worst_pair(per_column(weight, True, hessian=hessian)) < 2**15


def test_a_statement_does_not_trust_codes_that_miss_the_weight():
    x, weight = normal(0, 200, 64) * np.exp(normal(1, 64)) + 3, normal(2, 64, 8)
    conditioner = Conditioner.fit(Conditioning.ROTATED, seen(x), weight)
    quantizer = Quantizer(StaticInt8(), conditioner, x.mean(0))
    right, unconditioned = quantizer.codes(conditioner.weight(weight)), quantizer.codes(weight)
    np.testing.assert_allclose(
        stated_bias(right, None, quantizer, weight), x.mean(0) @ weight, atol=1e-4
    )
    assert np.isnan(stated_bias(unconditioned, None, quantizer, weight))


@pytest.mark.parametrize("depth", [80, 800])
def test_compensation_lowers_the_error_on_rows_that_it_did_not_see(depth):
    mixing, weight = normal(0, 12, depth), normal(1, depth, 16)
    fitted, unseen = (normal(k, 400, 12) @ mixing + normal(k + 1, 400, depth) / 2 for k in (2, 4))

    def error(hessian):
        return np.square(unseen @ (in_blocks(weight, 4, 32, hessian).real() - weight)).mean()

    assert error(hessian_factors(fitted)) < error(None) / 2


def test_a_range_gives_up_its_tail_only_where_that_pays():
    gaussian, flat = normal(0, 2000, 256), np.linspace(-1, 1, 10**5).reshape(2000, -1)
    gaussian[0, 0] = 7
    assert 4 < 128 * Grid.clipping(gaussian, -7, 7, False).scale < 6.5
    assert 128 * Grid.clipping(flat, -1, 1, False).scale > 1


def test_a_product_whose_large_terms_cancel_is_exact():
    grid, weight = Grid.spanning(-3e4, 3e4), np.float32([[0.7], [0.3], [-1], [1 / 127]])
    x = np.float32([[100, 100, 100, 1]]) * grid.scale
    codes = per_column(weight)
    product = StaticInt8(grid=grid).reference(x, codes)
    assert product.item() == grid.scale * codes.scales[0, 0]


def test_a_block_of_zeros_has_a_scale_that_hides_the_kernels_rounding():
    weight = np.float32([[0, 1], [0, -2]])
    rounded = in_blocks(weight, bits=8, block=2)
    assert 0 < rounded.scales[0, 0] < 1e-12
    np.testing.assert_array_equal(rounded.real(), weight)
