"""Plans for a kind of CPU and a number of threads."""

import numpy as np
import pytest

import qpasses
from qpasses.base.options import Options
from qpasses.commands import benchmark
from qpasses.quantization.estimates import Estimate
from qpasses.quantization.problem import Choice, Problem, Site
from qpasses.runtime.client import Mode, Runtime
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


@pytest.mark.parametrize(("cpu", "least", "most"), [("avx2", 1.66, 1.96), ("vnni", 2.7, 3.5)])
def test_the_estimate_for_a_large_layer_is_near_the_ratio_of_the_cpus_kernels(cpu, least, most):
    model = with_weights(
        "g (float[n, m, 512] x) => (float[n, m, 512] y) { y = MatMul(x, w) }", w=(512, 512)
    )
    result = qpasses.quantize(model, inputs=gaussian(6, x=(1, 64, 512)), cpu=cpu)
    (plan,) = (plan for plan in result.report["frontier"] if plan["chosen"])
    assert least < plan["speedup"] < most


def test_only_a_head_gives_up_its_static_range():
    model = with_weights(
        """g (float[1, 64, 256] x) => (float[1, 256] y) {
          [body] a = MatMul(x, body)
          turned = Transpose<perm = [0, 2, 1]>(a)
          scores = MatMul(a, turned)
          b = MatMul(scores, x)
          pooled = ReduceMean<axes = [1], keepdims = 0>(b)
          [head] y = MatMul(pooled, head)
        }""",
        body=(256, 256),
        head=(256, 256),
    )
    result = qpasses.quantize(model, inputs=gaussian(8, x=(1, 64, 256)), min_snr=10)
    kinds = {layer["node"]: layer["form"].split()[0] for layer in result.report["layers"]}
    assert (kinds["body"], kinds["head"]) == ("static", "per-token")


def test_the_estimate_counts_what_was_saved_before_any_layer_was_quantized():
    def estimate(steps):
        model = with_weights(
            f"g (float[1, 64, 32, 32] x) => (float[1, 64, 32, 32] y) {{ a = Conv(x, w) {steps} }}",
            w=(64, 64, 1, 1),
            factor=np.full((64, 1, 1), 2),
        )
        result = qpasses.quantize(model, inputs=gaussian(6, x=(1, 64, 32, 32)), cpu="avx2")
        return result.report["estimated_speedup"]["avx2"]

    # The factors go into the weight, so that both results are the same graph.
    scaled = estimate("b = Div(a, factor) c = Div(b, factor) y = Div(c, factor)")
    assert 1.5 < scaled / estimate("y = Identity(a)") < 1.9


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


def language_model(extra_input=""):
    return with_weights(
        f"""g (int64[n, m] input_ids, float[n, 1, p, 4] past_key{extra_input})
            => (float[n, m, 256] logits, float[n, 1, p, 4] present_key) {{
          x = Gather(table, input_ids)
          [widen] wide = MatMul(x, up)
          active = Relu(wide)
          [narrow] logits = MatMul(active, down)
          present_key = Identity(past_key)
        }}""",
        table=np.random.default_rng(1).standard_normal((256, 256)),
        up=(256, 1024),
        down=(1024, 256),
    )


@pytest.mark.parametrize(
    ("extra_input", "weights", "in_4_bits"),
    [
        ("", None, {"widen"}),
        (", float[n, 3, 4] encoder_hidden_states", None, set()),
        (", float[n, 3, 4] encoder_hidden_states", "int4", {"widen", "narrow"}),
    ],
)
def test_which_layers_of_a_decoder_take_4_bits(extra_input, weights, in_4_bits):
    encoded = {"encoder_hidden_states": np.ones((1, 3, 4), np.float32)} if extra_input else {}
    prompts = np.random.default_rng(0).integers(0, 256, (6, 1, 16))
    inputs = [{"input_ids": ids} | encoded for ids in prompts]
    asked = {"weights": weights} if weights else {}
    result = qpasses.quantize(language_model(extra_input), inputs=inputs, max_kl=0.5, **asked)
    layers = result.report["layers"]
    assert {"widen", "narrow"} <= {layer["node"] for layer in layers}
    assert {layer["node"] for layer in layers if "4-bit blocks" in layer["form"]} == in_4_bits


def test_an_arm_cpu_is_the_arm_target():
    by_cpu = Options.of("quantize", cpu="arm")
    assert by_cpu == Options.of("quantize", target="onnxruntime-arm")
    assert RATES.under(by_cpu).node.by_cpu.keys() == {"arm"}


@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
def test_the_benchmark_runs_on_the_targets_runtime_and_threads(target, monkeypatch):
    pytest.importorskip(target)
    monkeypatch.setattr(benchmark, "_BUDGET_SECONDS", 0)
    timed, load = [], Runtime.load

    def watched(runtime, program, mode=Mode.REFERENCE, **settings):
        timed.extend([(runtime.name, settings["threads"])] if mode == Mode.TIMED else [])
        return load(runtime, program, mode, **settings)

    monkeypatch.setattr(Runtime, "load", watched)
    model = with_weights("g (float[2, 8] x) => (float[2, 8] y) { y = MatMul(x, w) }", w=(8, 8))
    result = qpasses.optimize(model, target=target, benchmark=True, threads=3, verify=False)
    assert timed == [(target, 3)] * 2
    assert result.report["benchmark"]["runtime"] == target
