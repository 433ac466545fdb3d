"""Ruined outputs that one pooled SNR lets through, and sound ones that must still pass."""

import numpy as np
import pytest

from qpasses.metrics.measure import Measure
from qpasses.metrics.outputs import Budget, as_array
from qpasses.model.stored import read
from qpasses.runtime.client import Runtime
from qpasses.runtime.copies import program_of
from qpasses.runtime.draws import with_fixed_draws
from tests.support.float_networks import gaussian, with_weights

RNG = np.random.default_rng(1)
ROWS, IMAGE = "float[n, 16] x", "float[1, 8, 12, 12] x"
UNITS = np.array([800, 5, 0.1, 0.01])


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as started:
        yield started


def model_of(inputs, body, output="float[] y", opset=17, **weights):
    ints = "<int64[3] flat = {1, -1, 144}, int64[1] one = {1}, float zero = {0}>"
    model = with_weights(f"g ({inputs}) => ({output}) {ints} {{ {body} }}", opset, **weights)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


def samples_of(inputs, count=16, rows=8):
    return gaussian(count, x=(rows, 16) if inputs == ROWS else (1, 8, 12, 12))


def measured(runtime, model, samples, spoil):
    """Give the distance of the only output, where the candidate's is `spoil` of it."""
    program = program_of(read(model))
    distances = Measure.fit(program, samples, runtime).distances()
    for outputs in runtime.run(program, samples):
        distances.add(outputs, {k: spoil(as_array(v).copy()) for k, v in outputs.items()})
    return distances


def at(index, change):
    def spoil(y):
        y[index] = change(y[index])
        return y

    return spoil


def noisy(deviation):
    return lambda y: (y + RNG.normal(0, deviation, y.shape)).astype(y.dtype)


def lost(y):
    return np.full_like(y, y.mean())


DETECTOR = """
    a = Conv(x, wb) b = Reshape(a, flat) boxes = Mul(b, pixels)
    c = Conv(x, ws, bs) d = Reshape(c, flat) scores = Sigmoid(d)
    joined = Concat<axis = 1>(boxes, scores)"""
HEADS = {"wb": (4, 8, 1, 1), "ws": (40, 8, 1, 1), "bs": np.full(40, -4), "pixels": 300}
TRAPS = {
    "scores beside boxes": (
        IMAGE, f"{DETECTOR} y = Identity(joined)", HEADS,
        at(np.s_[:, 4:], lost), "channels 4 to 43",
    ),
    "the same, transposed": (
        IMAGE, f"{DETECTOR} y = Transpose<perm = [0, 2, 1]>(joined)", HEADS,
        at(np.s_[..., 4:], lost), "channels 4 to 43",
    ),
    "the same, flattened": (
        IMAGE,
        f"{DETECTOR} e = Flatten(boxes) f = Flatten(scores) y = Concat<axis = 1>(e, f)", HEADS,
        at(np.s_[:, 576:], lost), "channels 576 to 6335",
    ),
    "objectness among busy classes": (
        IMAGE, "c = Conv(x, w, b) y = Sigmoid(c)",
        {"w": (80, 8, 1, 1), "b": [-3, *[0] * 79]},
        at(np.s_[:, 0], lost), "detections in channel 0",
    ),
    "a joint score that seldom fires": (
        IMAGE, "c = Conv(x, w, b) p = Sigmoid(c) d = Conv(x, v) q = Sigmoid(d) y = Mul(p, q)",
        {"w": (80, 8, 1, 1), "b": [-2, *[0] * 79], "v": (1, 8, 1, 1)},
        at(np.s_[:, 0], lost), "detections in channel 0",
    ),
    "units in the weights": (
        ROWS, "y = MatMul(x, w)", {"w": RNG.normal(size=(16, 4)) * UNITS},
        at(np.s_[:, 3], lost), "channel 3",
    ),
    "units of many targets": (
        ROWS, "y = MatMul(x, w)", {"w": RNG.normal(size=(16, 64)) * UNITS.repeat(16)},
        at(np.s_[:, 48:], lost), "channel",
    ),
    "units of a map with its channels last": (
        IMAGE, "a = Conv(x, w) b = Transpose<perm = [0, 2, 3, 1]>(a) y = Mul(b, units)",
        {"w": (4, 8, 1, 1), "units": UNITS}, at(np.s_[..., 1], lost), "channel 1",
    ),
    "a large mean": (
        ROWS, "y = Gemm(x, w, b)", {"w": (16, 1), "b": [1000]}, lost, "the variation",
    ),
    "large means of many targets": (
        ROWS, "y = Gemm(x, w, b)", {"w": (16, 64), "b": RNG.normal(0, 100, 64)},
        noisy(1), "the variation",
    ),
    "a large negative mean, which is no mask": (
        ROWS, "y = Gemm(x, w, b)", {"w": (16, 2), "b": [-1e4, 0]},
        at(np.s_[:, 0], lost), "the variation",
    ),
    "a depth map": (
        IMAGE, "a = Conv(x, w, b) y = Squeeze(a, one)", {"w": (1, 8, 1, 1), "b": [30]},
        noisy(0.5), "the variation",
    ),
    "a fill from a Where": (
        ROWS, "a = MatMul(x, w) legal = Less(x, zero) y = Where(legal, a, fill)",
        {"w": (16, 16), "fill": 1e9}, noisy(1), "",
    ),
    "a mask that is added": (
        ROWS,
        "a = MatMul(x, w) b = Less(x, zero) c = Cast<to = 1>(b) d = Mul(c, fill) y = Add(a, d)",
        {"w": (16, 16), "fill": -1e4}, noisy(1), "",
    ),
    "a fill that is then scaled": (
        ROWS, "a = MatMul(x, w) legal = Less(x, zero) b = Where(legal, a, fill) y = Mul(b, fill)",
        {"w": (16, 16), "fill": 1e3}, noisy(1e3), "",
    ),
    "an offset that a mask of zeros cuts up": (
        ROWS, "a = Gemm(x, w, b) c = Less(x, zero) d = Cast<to = 1>(c) y = Mul(a, d)",
        {"w": (16, 16), "b": [100] * 16}, lambda y: np.where(y, 100, y), "the variation",
    ),
    "scores beside boxes, in a branch": (
        IMAGE,
        f"""on = Cast<to = 9>(one) y = If(on) <
          then_branch = yes () => (float[] joined) {{ {DETECTOR} }},
          else_branch = no () => (float[] other) {{ other = Reshape(x, flat) }}>""", HEADS,
        at(np.s_[:, 4:], lost), "channels 4 to 43",
    ),
    "a correction to the input": (
        IMAGE, "a = Conv(x, w) y = Add(x, a)", {"w": RNG.normal(0, 0.01, (8, 8, 1, 1))},
        noisy(0.03), "the residual",
    ),
    "offsets from a grid": (
        IMAGE, "a = Conv(x, w) b = Add(a, grid) y = Mul(b, stride)",
        {"w": (2, 8, 1, 1), "grid": np.indices((12, 12)) * 20, "stride": 8},
        noisy(8), "the residual",
    ),
    "a background class": (
        IMAGE, "a = Conv(x, w, b) y = Softmax<axis = 1>(a)",
        {"w": (3, 8, 1, 1), "b": [6, 0, 0]},
        lambda y: np.broadcast_to(y.mean((2, 3), keepdims=True), y.shape), "",
    ),
    "a massive activation": (
        ROWS, "a = MatMul(x, w) y = LayerNormalization(a, gain)",
        {"w": (16, 64), "gain": [300, *[1] * 63]}, at(np.s_[:, 1:], lost), "channels 1 to 63",
    ),
    "clipped peaks": (
        IMAGE, "a = Conv(x, w) b = Sub(a, high) c = Relu(b) d = Mul(c, steep) y = Add(a, d)",
        {"w": (1, 8, 1, 1), "high": 2, "steep": 12}, lambda y: y.clip(max=2.8), "peaks",
    ),
    "probabilities in maps": (
        ROWS,
        "a = Gemm(x, w, b) p = Softmax(a) y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(p)",
        {"w": (16, 2), "b": [6, 0]}, lambda y: np.broadcast_to(y.mean(0), y.shape), "",
    ),
    "an image of bytes": (
        IMAGE, "a = Conv(x, w, b) y = Cast<to = 2>(a)",
        {"w": RNG.normal(0, 4, (3, 8, 1, 1)), "b": [180] * 3}, lost, "the variation",
    ),
    "a rare mask": (
        IMAGE, "a = Conv(x, w) y = Greater(a, high)", {"w": (1, 8, 1, 1), "high": 1.9},
        np.zeros_like, "the rarer labels",
    ),
}  # fmt: skip
TYPES = {"Greater": "bool[] y", "Cast<to = 2>": "uint8[] y", "ZipMap": "seq(map(int64, float)) y"}


@pytest.mark.parametrize("name", TRAPS)
def test_nothing_else_in_an_output_hides_its_ruin(runtime, name):
    inputs, body, weights, ruin, part = TRAPS[name]
    output = next((text for op, text in TYPES.items() if op in body), "float[] y")
    model, samples = model_of(inputs, body, output, **weights), samples_of(inputs)
    distances = measured(runtime, model, samples, ruin)
    assert distances.snr_db > 20
    (miss,) = Budget(min_snr=20).misses(distances)
    assert part in miss
    rounded = measured(runtime, model, samples, lambda y: (y * (1 + 1e-7)).astype(y.dtype))
    assert not Budget(min_snr=30).misses(rounded)


@pytest.mark.parametrize("quiet", [2, 8, 15])
def test_loud_samples_do_not_hide_quiet_ones(runtime, quiet):
    samples = samples_of(IMAGE)
    for sample in samples[:quiet]:
        sample["x"] /= 100
    model = model_of(IMAGE, "y = Conv(x, w)", w=(2, 8, 1, 1))
    distances = measured(runtime, model, samples, noisy(0.01))
    assert distances.snr_db > 20
    assert "sample" in Budget(min_snr=20).misses(distances)[0]


@pytest.mark.parametrize(
    ("tail", "width", "rows"),
    [
        ("y = LayerNormalization(a, gain, shift)", 384, 8),
        ("b = Add(a, shift) y = LpNormalization(b)", 384, 1),
        ("y = Relu(a)", 384, 8),
        ("y = Identity(a)", 1000, 1),
        ("y = Identity(a)", 10, 8),
        ("y = Identity(a)", 1, 8),
    ],
)
def test_embeddings_and_plain_outputs_are_held_to_little_more_than_their_snr(
    runtime, tail, width, rows
):
    rng = np.random.default_rng(0)
    weights = {"w": (16, width), "gain": rng.uniform(0, 2, width), "shift": rng.normal(0, 2, width)}
    model = model_of(ROWS, f"a = MatMul(x, w) {tail}", **weights)
    distances = measured(runtime, model, samples_of(ROWS, rows=rows), noisy(0.01))
    assert -10 * np.log10(distances.noise) > distances.snr_db - 1


@pytest.mark.parametrize(
    ("tail", "weights"),
    [
        ("b = Relu(x) c = Pow(b, power) y = Gemm(c, w, bias)",
         {"power": 2, "w": np.kron(np.eye(16), np.eye(1, 30)) * 4 + RNG.normal(0, 0.2, (16, 480)),
          "bias": [-10] * 480}),
        ("y = Gemm(x, w, bias)", {"w": np.full((16, 2), [0.25, -0.24]), "bias": [2, -2]}),
    ],
    ids=["the winners of many", "a common class"],
)  # fmt: skip
def test_class_scores_are_judged_by_what_decides(runtime, tail, weights):
    model, samples = model_of(ROWS, tail, **weights), samples_of(ROWS)
    plain = measured(runtime, model, samples, noisy(0.1))
    assert -10 * np.log10(plain.noise) > plain.snr_db - 3
    weights = weights | {"bias": np.add(weights["bias"], 1000)}
    shifted = measured(runtime, model_of(ROWS, tail, **weights), samples, noisy(0.1))
    assert shifted.noise > 100 * max(output.noise for output in shifted)


def test_a_fill_must_stay_in_place(runtime):
    body = "a = MatMul(x, w) legal = Less(x, zero) y = Where(legal, a, fill)"
    model, samples = model_of(ROWS, body, w=(16, 16), fill=-1e9), samples_of(ROWS)
    assert measured(runtime, model, samples, lambda y: y.clip(-1)).noise > 1


@pytest.mark.parametrize(
    ("body", "name", "has_classes"),
    [("y = Softmax<axis = 1>(a)", "y", True), ("logits = Identity(a)", "logits", True),
     ("y = Identity(a)", "y", False), ("y = Sigmoid(a)", "y", False)],
)  # fmt: skip
def test_top1_is_shown_only_for_classes_and_along_their_axis(runtime, body, name, has_classes):
    model = model_of(IMAGE, f"a = Conv(x, w) {body}", f"float[] {name}", w=(3, 8, 1, 1))
    (output,) = measured(runtime, model, samples_of(IMAGE), lambda y: y * np.arange(1, 13))
    assert output.to_report().get("top1") == (1 if has_classes else None)


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [("RandomNormalLike<mean = 3.0, scale = 2.0>(x)", 3, 2),
     ("RandomUniform<shape = [500, 16], high = 12.0>()", 6, 12**0.5)],
)  # fmt: skip
def test_every_run_gets_the_same_draws(runtime, opset, draw, mean, deviation):
    model = model_of(ROWS, f"y = {draw} z = {draw}", "float[] y, float[] z", opset)
    program = with_fixed_draws(program_of(read(model)))
    first, second = runtime.run(program, samples_of(ROWS, 2, rows=500))
    np.testing.assert_array_equal(first["y"], second["y"])
    assert (first["y"].mean(), first["y"].std()) == pytest.approx((mean, deviation), abs=0.1)
    assert abs(np.corrcoef(first["y"].ravel(), first["z"].ravel())[0, 1]) < 0.05
