"""`quantize` end to end. Every budget is checked again here, on samples that it never saw."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.transformers import float16

import qpasses
from qpasses.base.errors import MismatchError, UsageError
from tests.support import float_networks as networks
from tests.support.command import run_command
from tests.support.float_networks import WIDTH, gaussian, with_weights


def outputs(model, samples):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return np.concatenate([session.run(None, sample)[0].ravel() for sample in samples])


def snr(model, result, samples):
    wanted, got = outputs(model, samples).astype(float), outputs(result.to_proto(), samples)
    return 10 * np.log10(np.square(wanted).sum() / np.square(wanted - got).sum())


def forms(result):
    return {layer["node"]: layer["form"] for layer in result.report["layers"]}


@pytest.fixture(scope="module")
def block():
    return qpasses.quantize(networks.outlier_block(), inputs=networks.tokens(12), min_snr=30)


def test_outlier_channels_are_smoothed_away(block):
    assert block.report["after"]["integer_layers"] == 2
    assert forms(block)["up"] != "static int8"
    assert snr(networks.outlier_block(), block, networks.tokens(4, seed=1)) > 29.5


def test_the_report_ranks_layers_and_marks_its_plan(block):
    report = block.report
    alone = [layer["snr_db"] for layer in report["layers"]]
    assert alone == sorted(alone)
    assert alone[0] > report["outputs"][0]["snr_db"] > report["budget"]["min_snr"]
    assert sum(plan["chosen"] for plan in report["frontier"]) == 1
    assert report["validation"]["status"] == "close"


def test_a_row_does_not_depend_on_its_batch(block):
    (alone,) = networks.tokens(1, seed=2)
    batch = {"x": np.concatenate([alone["x"], np.eye(48, WIDTH, dtype=np.float32)[None]])}
    together = outputs(block.to_proto(), [batch])
    np.testing.assert_array_equal(outputs(block.to_proto(), [alone]), together[: 48 * WIDTH])


def test_the_command_writes_the_same_bytes(block, tmp_path, capsys):
    onnx.save(networks.outlier_block(), tmp_path / "float.onnx")
    (samples := tmp_path / "samples").mkdir()
    for number, sample in enumerate(networks.tokens(12)):
        np.savez(samples / f"{number:02}.npz", **sample)
    out, report = tmp_path / "out.onnx", tmp_path / "report.json"
    flags = "--inputs", samples, "--min-snr", 30, "--report", report
    assert run_command(capsys, "quantize", tmp_path / "float.onnx", out, *flags).code == 0
    assert onnx.load(out) == block.to_proto()
    assert json.loads(report.read_text())["after"]["bytes"] == out.stat().st_size


def test_a_kept_layer_stays_in_float():
    result = qpasses.quantize(networks.outlier_block(), inputs=networks.tokens(8), keep=["down"])
    assert [*forms(result)] == ["up"]


def test_a_budget_that_nothing_meets_gives_the_float_model():
    result = qpasses.quantize(networks.outlier_block(), inputs=networks.tokens(8), min_snr=80)
    assert result.report["forms"] == {"float": 2}
    assert "no plan that pays is within the budget" in result.report["remarks"][0]


def test_a_layer_too_small_to_gain_is_left():
    model = with_weights("g (float[1, 4] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    result = qpasses.quantize(model, inputs=gaussian(8, x=(1, 4)))
    assert result.report["after"]["ops"] == {"MatMul": 1}
    assert result.report["remarks"][0].startswith("Nothing was quantized")


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (3, {}, "pass at least 4 with --inputs"),
        (8, {"max_kl": 0.1}, "needs a language model's logits"),
        (8, {"min_snr": float("nan")}, "--min-snr takes a number"),
        (8, {"target": "arithmetic"}, "no forms for the target 'arithmetic'"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(count, options, message):
    with pytest.raises(UsageError, match=message):
        qpasses.quantize(networks.outlier_block(), inputs=networks.tokens(count), **options)


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt", "integer", "webgpu"])
def test_a_convolutional_network_on_each_kind_of_target(target):
    model = networks.residual_network()
    result = qpasses.quantize(model, inputs=networks.images(8), min_snr=25, target=target)
    assert {"first", "second"} <= forms(result).keys()
    assert snr(model, result, networks.images(4, seed=1)) > 24.5
    assert result.report["after"]["bytes"] < 0.7 * result.report["before"]["bytes"]
    if target == "onnxruntime":  # Codes pass from layer to layer, with no factor between them.
        assert result.report["rules"]["cancel_equalization"] >= 3


def test_a_target_without_float_fails_a_budget_that_int8_misses():
    with pytest.raises(MismatchError, match="needs every layer quantized"):
        qpasses.quantize(
            networks.residual_network(), inputs=networks.images(4), min_snr=60, target="integer"
        )


@pytest.mark.parametrize(("weights", "bytes_per_weight"), [("int8", 1.2), ("int4", 0.9)])
def test_a_head_shares_its_table(weights, bytes_per_weight):
    model = networks.tied_language_model()
    result = qpasses.quantize(model, inputs=networks.prompts(8), weights=weights)
    assert forms(result)["embed"] == forms(result)["head"]
    assert result.report["budget"] == {"max_kl": 0.05}
    assert 0 < result.report["outputs"][0]["kl"] < 0.05
    assert result.report["after"]["bytes"] < bytes_per_weight * result.report["before"]["bytes"] / 4


def test_layers_in_subgraphs_are_calibrated_where_samples_reach_them():
    shape = f"float[48, {WIDTH}]"
    model = with_weights(
        f"""g ({shape} x, bool flag) => ({shape} y) <int64 trips = {{2}}, bool go = {{1}}> {{
          looped = Loop(trips, go, x) <
          body = body (int64 k, bool on, {shape} h) => (bool still, {shape} next) {{
            still = Identity(on)
            [repeated] next = MatMul(h, a)
          }}>
          y = If(flag) <
            then_branch = yes () => ({shape} t) {{ [taken] t = MatMul(looped, b) }},
            else_branch = no () => ({shape} e) {{
              [twin] u = MatMul(x, b)
              [unseen] e = MatMul(u, c)
            }}>
        }}""",
        **dict.fromkeys("abc", (WIDTH, WIDTH)),
    )
    samples = [sample | {"flag": np.array(True)} for sample in gaussian(12, x=(48, WIDTH))]
    result = qpasses.quantize(model, inputs=samples[:8])
    assert forms(result).keys() == {"repeated", "taken", "twin"}
    assert "'unseen'; they stay float" in result.report["remarks"][0]
    assert snr(model, result, samples[8:]) > 25


def test_a_partly_quantized_model_gets_its_accuracy_level_and_the_rest():
    model = with_weights(
        f"""g (float[batch, length, {WIDTH}] x) => (float[batch, length, {WIDTH}] y)
        <uint8[256,4,16] packed = {{...}}, float[256,4] scales = {{...}}> {{
          [blocks] h = com.microsoft.MatMulNBits<K = {WIDTH}, N = 256, block_size = 32>(
            x, packed, scales)
          [plain] y = MatMul(h, w)
        }}""",
        w=(256, WIDTH),
    )
    result = qpasses.quantize(model, inputs=networks.tokens(8))
    assert forms(result).keys() == {"blocks", "plain"}
    assert snr(model, result, networks.tokens(4, seed=1)) > 25


def test_an_lstm_runs_in_integers():
    model = with_weights(
        f"""g (float[steps, 1, {WIDTH}] x) => (float[steps, 1, 1, {WIDTH}] y) {{
          [cells] y = LSTM<hidden_size = {WIDTH}>(x, w, r)
        }}""",
        **{
            name: np.random.default_rng(ord(name)).normal(0, 0.1, (1, 4 * WIDTH, WIDTH))
            for name in "wr"
        },
    )
    samples = gaussian(8, x=(20, 1, WIDTH))
    result = qpasses.quantize(model, inputs=samples[:6])
    assert forms(result) == {"cells": "dynamic int8"}
    assert snr(model, result, samples[6:]) > 30


@pytest.mark.parametrize(("kind", "gates", "size"), [("GRU", 3, 512), ("RNN", 1, 1024)])
def test_a_wide_recurrent_layer_without_a_kernel_runs_in_integers(kind, gates, size):
    rng = np.random.default_rng(0)
    model = with_weights(
        f"""g (float[steps, 1, {WIDTH}] x) => (float[1, 1, {size}] last) {{
          [cells] all, last = {kind}<hidden_size = {size}>(x, w, r)
        }}""",
        w=rng.normal(0, 0.1, (1, gates * size, WIDTH)),
        r=rng.normal(0, 0.02, (1, gates * size, size)),
    )
    samples = gaussian(10, x=(8, 1, WIDTH))
    result = qpasses.quantize(model, inputs=samples[:8])
    assert forms(result) == {"cells": "dynamic int8"}
    assert snr(model, result, samples[8:]) > 30


def test_a_transposed_convolution_runs_in_an_integer_kernel():
    model = with_weights(
        """g (float[n, 64, h, w] x) => (float[n, 64, a, b] y) {
          [up] wide = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, first)
          active = Relu(wide)
          [after] y = Conv<pads = [1, 1, 1, 1]>(active, second)
        }""",
        first=(64, 64, 4, 4),
        second=(64, 64, 3, 3),
    )
    samples = gaussian(8, x=(1, 64, 12, 12))
    result = qpasses.quantize(model, inputs=samples[:6])
    assert result.report["after"]["integer_layers"] == 2
    assert snr(model, result, samples[6:]) > 25


def test_attention_over_many_keys_runs_in_integers():
    model = with_weights(
        """g (float[n, m, 128] x) => (float[n, m, 128] y) {
          [attend] y = com.microsoft.MultiHeadAttention<num_heads = 2, scale = 0.03>(x, x, x)
        }"""
    )
    samples = gaussian(6, x=(1, 600, 128))
    result = qpasses.quantize(model, inputs=samples[:4])
    assert forms(result) == {"attend": "int8 attention"}
    assert snr(model, result, samples[4:]) > 20


def test_a_half_precision_model_keeps_its_interface():
    half = float16.convert_float_to_float16(networks.outlier_block())
    samples = [{"x": sample["x"].astype(np.float16)} for sample in networks.tokens(12)]
    result = qpasses.quantize(half, inputs=samples[:8], min_snr=25)
    assert forms(result).keys() == {"up", "down"}
    assert outputs(result.to_proto(), samples[8:]).dtype == np.float16
    assert snr(half, result, samples[8:]) > 24


def test_a_convolution_of_loud_and_quiet_frames_takes_a_matmuls_form():
    model = with_weights(
        """g (float[n, 256, m] x) => (float[n, 1024, k] y) {
          [front] y = Conv<strides = [2]>(x, w)
        }""",
        w=(1024, 256, 3),
    )
    samples = gaussian(8, x=(1, 256, 200))
    for sample in samples:
        sample["x"][:, :3] *= 100
    result = qpasses.quantize(model, inputs=samples[:6], min_snr=38)
    assert forms(result)["front"].endswith(("smoothed", "centered", "rotated"))
    assert snr(model, result, samples[6:]) > 37


def test_compare_takes_equalization_along_a_residual_sum_for_no_error():
    model, samples = networks.residual_network(), networks.images(9)
    result = qpasses.quantize(model, inputs=samples[:8], min_snr=25)
    report = qpasses.compare(model, result.to_proto(), inputs=samples[8:]).report
    together = -10 * np.log10(sum(10 ** (-layer["snr_db"] / 10) for layer in report["layers"]))
    assert together == pytest.approx(report["outputs"][0]["snr_db"], abs=1.5)
    assert not any("span" in layer for layer in report["layers"])


def test_a_huge_weight_that_the_input_misses_is_no_false_alarm():
    weight = np.random.default_rng(0).normal(0, 0.02, (256, 8))
    weight[3] = 3000
    model = with_weights(
        "g (float[n, 256] x) => (float[n, 8] y) { masked = Mul(x, mask) y = MatMul(masked, w) }",
        mask=np.arange(256.0) != 3,
        w=weight,
    )
    plan = {"y": {"activation": "PER_BLOCK", "weight": {"bits": 4, "block": 128}}}
    assert qpasses.optimize(model, plan=plan).report["rules"]["quantize_matmul"] == 1


def test_both_branches_of_a_merged_model_share_their_codes():
    shape = f"float[48, {WIDTH}]"
    model = with_weights(
        f"""g ({shape} x, bool flag) => ({shape} y) {{
          y = If(flag) <
            then_branch = yes () => ({shape} t) {{ t = MatMul(x, w) }},
            else_branch = no () => ({shape} e) {{ u = Neg(x) e = MatMul(u, w) }}>
        }}""",
        w=(WIDTH, WIDTH),
    )
    samples = [sample | {"flag": np.array(True)} for sample in gaussian(8, x=(48, WIDTH))]
    report = qpasses.quantize(model, inputs=samples).report
    assert len(report["layers"]) == 2
    assert report["after"]["bytes"] < 1.5 * WIDTH**2
