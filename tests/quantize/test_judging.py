"""What `quantize` judges on, which samples it refuses, and what it says of its plan."""

import numpy as np
import pytest

import qpasses
from qpasses.base.errors import UsageError
from qpasses.model.stored import read
from qpasses.quantization.exemptions import CONSTANT, LENGTH, exemptions
from qpasses.quantization.variety import Variety
from qpasses.report.terminal import render
from qpasses.runtime.copies import program_of
from tests.support.float_networks import WIDTH, gaussian, with_weights

ROWS = f"float[48, {WIDTH}]"


def layer(tail="y = Identity(a)", **weights):
    text = f"g ({ROWS} x) => (float[48, 256] y) {{ [layer] a = MatMul(x, w) {tail} }}"
    return with_weights(text, w=(WIDTH, 256), **weights)


def rows(count, seed=0):
    return gaussian(count, seed, x=(48, WIDTH))


def test_a_language_models_other_outputs_keep_a_budget():
    model = with_weights(
        """g (int64[1, n] input_ids) => (float[1, n, 512] logits, float[1, n, 256] values) {
          x = Gather(table, input_ids)
          hidden = Relu(x)
          [head] logits = MatMul(hidden, head)
          [value] near = MatMul(x, value)
          exact = MatMul(x, near_value)
          values = Sub(near, exact)
        }""",
        table=(512, 256),
        head=(256, 512),
        value=(value := np.random.default_rng(0).normal(size=(256, 256))),
        near_value=value + np.random.default_rng(1).normal(size=(256, 256)) / 100,
    )
    prompts = [
        {"input_ids": np.random.default_rng(k).integers(512, size=(1, 48))} for k in range(8)
    ]
    report = qpasses.quantize(model, inputs=prompts).report
    assert "head" in {layer["node"] for layer in report["layers"]}
    assert report["outputs"][1]["snr_db"] > 20


def test_one_sample_of_a_stack_is_timed():
    model = with_weights(
        "g (float[n, 48, 256] x) => (float[n, 48, 256] y) { y = MatMul(x, w) }", w=(256, 256)
    )
    stack = np.random.default_rng(0).normal(size=(8, 48, 256)).astype("f")
    report = qpasses.quantize(model, inputs=stack, benchmark=True).report
    assert report["benchmark"]["shapes"] == {"x": [1, 48, 256]}


def beside(**values):
    return [sample | values for sample in rows(8)]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (rows(1) * 32, "input 'x' hardly varies: the 32 samples are copies of one"),
        ([{"x": rows(1)[0]["x"] + s["x"] / 1000} for s in rows(8)], "copies of one"),
        (rows(3) * 8, "copies of only 3; bring at least 4"),
        ([{"x": np.zeros((n, 4), int)} for n in range(1, 9)], "'x' is all zeros"),
        (beside(image=np.zeros((8, 8))), "'image' is all zeros"),
        (beside(carry=np.zeros((2, 64))), "'carry' is a state that never varies"),
        (beside(state=np.ones((2, 64))), "'state' is a state that never varies"),
    ],
)
def test_samples_that_say_nothing_are_refused(samples, message):
    with pytest.raises(UsageError, match=message):
        Variety(samples).check(4, {"next": (2, 64)})


def test_inputs_may_be_rightly_constant():
    constants = {
        "sr": np.array(16000),
        "token_type_ids": np.zeros((1, 99), int),
        "mask": np.zeros((2, 64)),
        "past": np.zeros((1, 2, 0, 8)),
        "style": np.ones((2, 64)),
        "h0": np.zeros((1, 99)),
    }
    variety = Variety(beside(**constants) * 2)
    variety.check(8, {"next": (2, 64)})
    assert (variety.constant_inputs, len(variety.distinct)) == (list(constants), 8)


def test_no_range_is_fitted_to_a_constant_input_and_a_length_is_left_alone():
    model = with_weights(
        """g (float[1, 8] x, float[1, 8] style, float[1, 8] mask) => (float[1, n] y) {
          [styled] s = MatMul(style, w)
          [mixed] m = Add(x, s)
          [masked] k = Mul(m, mask)
          [body] h = MatMul(k, w)
          [duration] d = MatMul(x, v)
          rounded = Ceil(d) counts = Cast<to = 7>(rounded) flat = Squeeze(counts)
          y = Tile(h, flat)
        }""",
        w=(8, 8),
        v=(8, 2),
    )
    found = exemptions(program_of(read(model)), ["style", "mask"])
    found.pop("", None)
    assert found == {"styled": CONSTANT, "mixed": CONSTANT, "duration": LENGTH}


def test_test_inputs_are_judged_on_and_never_calibrated_on():
    model, samples = layer("y = Sin(a)"), rows(6)
    report = qpasses.quantize(model, inputs=samples, test_inputs=samples[4:]).report
    assert report["samples"] == {"calibration": 4, "held_out": 2}
    assert report["layers"]
    assert report["plan"]["speedup"] > report["plan"]["safer"]["speedup"] >= 1
    assert "Output 'y' takes" in render(report)
    loud = [{"x": sample["x"] * 100} for sample in rows(2, seed=1)]
    report = qpasses.quantize(model, inputs=samples, test_inputs=loud).report
    assert report["plan"]["float"] == {"too much error for the gain": ["layer"]}
    with pytest.raises(UsageError, match="has the samples of --inputs"):
        qpasses.quantize(model, inputs=samples, test_inputs=samples)


def test_an_erratic_error_is_judged_on_the_calibration_samples_too():
    model = with_weights(
        f"""g ({ROWS} x, float[1] gain) => (float[48, 256] y) {{
          product = MatMul(x, w) scaled = Mul(product, gain) y = Sin(scaled)
        }}""",
        w=(WIDTH, 256),
    )
    gains = [300, *[1] * 14, 2]
    samples = [s | {"gain": np.float32([g])} for s, g in zip(rows(16), gains, strict=True)]
    assert not qpasses.quantize(model, inputs=samples).report["layers"]
    assert qpasses.quantize(model, inputs=samples[1:]).report["layers"]


def test_a_model_that_draws_noise_is_quantized():
    model = layer("noise = RandomNormalLike(a) y = Add(a, noise)")
    assert qpasses.quantize(model, inputs=rows(8)).report["outputs"][0]["snr_db"] > 30


def test_weights_that_are_inputs_get_the_way_out():
    model = layer()
    model.graph.input.add(name="w").type.tensor_type.elem_type = 1
    (remark,) = qpasses.quantize(model, inputs=rows(8)).report["remarks"]
    assert "--freeze-initializers" in remark


def test_a_detector_needs_samples_with_something_to_find():
    model = with_weights(
        "g (float[1, 8, 16, 16] x) => (float[1, 1, 16, 16] y) { a = Conv(x, w, b) y = Sigmoid(a) }",
        w=(1, 8, 1, 1),
        b=[-9],
    )
    samples = gaussian(8, x=(1, 8, 16, 16))
    with pytest.raises(UsageError, match="detects nothing in any sample of input 'x'"):
        qpasses.quantize(model, inputs=samples)
    samples[0]["x"] *= 10
    assert qpasses.quantize(model, inputs=samples).report["budget"]
