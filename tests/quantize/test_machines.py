"""Plans for a kind of CPU and a number of threads."""

import numpy as np
import pytest

import qpasses
from qpasses.base.options import Options
from qpasses.quantization.estimates import Estimate
from qpasses.quantization.problem import Choice, Problem, Site
from qpasses_rules.targets.onnxruntime.costs import RATES
from tests.support.float_networks import gaussian, with_weights


def on_x86(avx2, vnni):
    return Estimate.of((avx2 + vnni) / 2, {"avx2": avx2, "vnni": vnni})


@pytest.mark.parametrize("number", [3, 3.0, np.float64(3), np.float32(3), np.int64(3)])
def test_arithmetic_carries_the_figure_of_each_cpu(number):
    def formula(rate):
        return sum([number * rate, number / rate, number - rate, (rate - number) * rate / 2])

    got = formula(on_x86(8, 2))
    assert got == pytest.approx(formula(5))
    assert got.by_cpu == pytest.approx({"avx2": formula(8), "vnni": formula(2)})


@pytest.mark.parametrize(("avx2", "gain"), [(80, 2), (125, 0.8)])
def test_a_plan_that_is_slower_on_one_kind_of_cpu_gains_nothing(avx2, gain):
    choice = Choice("int8", on_x86(avx2, 20), 1, {})
    site = Site(["layer"], on_x86(100, 100), [choice], choice)
    assert Problem([site]).speedups({site: choice}) == {"avx2": 100 / avx2, "vnni": 5}
    assert Problem([site]).gain({site: choice}) == gain


def test_rates_are_those_of_the_named_cpu_or_of_both_kinds_of_x86():
    assert RATES.under(Options(cpu="avx2")) == RATES.avx2
    both = {"avx2": RATES.avx2.int8_product, "vnni": RATES.vnni.int8_product}
    assert RATES.under(Options()).int8_product.by_cpu == both


def test_threads_divide_products_but_not_the_start_of_a_node():
    one, two = (RATES.under(Options(threads=threads)) for threads in (None, 2))
    assert 1.5 < one.float_product / two.float_product < 2
    assert one.node == two.node


@pytest.mark.parametrize(("cpu", "least", "most"), [("avx2", 1.4, 1.7), ("vnni", 2.7, 3.5)])
def test_the_estimate_for_a_large_layer_is_near_the_ratio_of_the_cpus_kernels(cpu, least, most):
    model = with_weights(
        "g (float[n, m, 512] x) => (float[n, m, 512] y) { y = MatMul(x, w) }", w=(512, 512)
    )
    result = qpasses.quantize(model, inputs=gaussian(6, x=(1, 64, 512)), cpu=cpu)
    (plan,) = (plan for plan in result.report["frontier"] if plan["chosen"])
    assert least < plan["speedup"] < most


@pytest.mark.parametrize(("threads", "integer_products"), [(1, 2), (4, 1)])
def test_attention_rounds_its_weights_only_where_one_thread_would_do_the_work(
    threads, integer_products
):
    model = with_weights(
        """g (float[n, m, 64] x) => (float[n, m, 64] y) {
          y = com.microsoft.MultiHeadAttention<num_heads = 1, scale = 0.03>(x, x, x)
        }"""
    )
    inputs = gaussian(4, x=(1, 1200, 64))
    result = qpasses.quantize(model, inputs=inputs, cpu="vnni", threads=threads)
    assert result.report["after"]["ops"]["com.microsoft.MatMulIntegerToFloat"] == integer_products
