"""`quantize` on detectors and mobile networks, and the 16-bit sums in its kernels."""

import numpy as np
import onnx
import onnxruntime
import pytest

import qpasses
from tests.quantize.test_quantize import forms, outputs, snr
from tests.support.float_networks import gaussian, with_weights

IMAGE = (1, 64, 16, 16)


def test_a_stronger_detection_than_calibration_saw_is_not_clipped():
    """As in YOLOv8, the scores share a tensor with boxes that one more layer decodes."""
    model = with_weights(
        """g (float[1, 64, 16, 16] x) => (float[1, 32, 16, 16] scores, float[1, 4, 16, 16] boxes) {
          [first] a = Conv<pads = [1, 1, 1, 1]>(x, first)
          b = Relu(a)
          [second] c = Conv<pads = [1, 1, 1, 1]>(b, second)
          features = Relu(c)
          classes = Conv<pads = [1, 1, 1, 1]>(features, classify, prior)
          bins = Conv(features, locate)
          both = Concat<axis = 1>(classes, bins)
          logits, spread = Split<axis = 1>(both)
          scores = Sigmoid(logits)
          boxes = Conv(spread, decode)
        }""",
        first=(64, 64, 3, 3),
        second=(64, 64, 3, 3),
        classify=(32, 64, 3, 3),
        prior=np.full(32, -2.5),
        locate=(32, 64, 1, 1),
        decode=(4, 32, 1, 1),
    )
    faint, objects = gaussian(8, x=IMAGE), gaussian(2, seed=1, x=IMAGE)
    for sample in objects:
        sample["x"][..., 4:12, 4:12] *= 3.5
    result = qpasses.quantize(model, inputs=faint, min_snr=15)
    wanted, got = outputs(model, objects), outputs(result.to_proto(), objects)
    assert outputs(model, faint).max() < 0.4 and wanted.max() > 0.8
    assert {"first", "second"} <= forms(result).keys()
    assert np.abs(wanted - got).max() < 0.08


def test_a_classifier_does_not_clip_the_features_of_a_class_that_calibration_lacked():
    model = with_weights(
        """g (float[1, 64, 16, 16] x) => (float[1, 256] y) {
          [first] a = Conv<pads = [1, 1, 1, 1]>(x, first)
          b = Relu(a)
          [second] c = Conv<pads = [1, 1, 1, 1]>(b, second)
          features = Relu(c)
          pooled = GlobalAveragePool(features)
          flat = Flatten(pooled)
          [head] y = MatMul(flat, head)
        }""",
        first=(64, 64, 3, 3),
        second=(128, 64, 3, 3),
        head=(128, 256),
    )
    # No value is larger than before, but the object now fills the picture.
    small, large = gaussian(16, x=IMAGE), gaussian(2, seed=1, x=IMAGE)
    for at, sample in enumerate(small):
        sample["x"][..., 2 + at % 4 :, :] = 0
    result = qpasses.quantize(model, inputs=small, min_snr=15)
    assert {"first", "second"} <= forms(result).keys()
    assert snr(model, result, large) > 25


def test_codes_pass_through_the_activations_of_a_mobile_block(tmp_path):
    model = with_weights(
        """g (float[1, 64, 16, 16] x) => (float[1, 4, 16, 16] y) {
          a = Conv(x, expand)
          b = HardSwish(a)
          c = Conv(b, first)
          gate = Sigmoid(c)
          d = Mul(c, gate)
          mean = ReduceMean<axes = [2, 3]>(d)
          squeezed = Conv(mean, excite)
          shares = Sigmoid(squeezed)
          e = Mul(d, shares)
          f = Conv(e, second)
          y = Conv(f, head)
        }""",
        expand=(256, 64, 1, 1),
        **dict.fromkeys(["first", "excite", "second"], (256, 256, 1, 1)),
        head=(4, 256, 1, 1),
    )
    samples = gaussian(10, x=IMAGE)
    result = qpasses.quantize(model, inputs=samples[:8], cpu="vnni")
    kernels = [node.op_type for node in as_deployed(result.to_proto(), tmp_path).graph.node]
    assert kernels.count("QLinearMul") == 3
    assert kernels.count("QuantizeLinear") == 1
    assert snr(model, result, samples[8:]) > 22


def as_deployed(model, folder):
    """Give the graph with the kernels that onnxruntime fuses, which no CPU changes."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "deployed.onnx")
    options.add_session_config_entry("session.qdqisint8allowed", "0")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


def largest_pairs(model, sample):
    """Give for each integer kernel the most that two neighbouring products could add up to.

    Without VNNI that sum is held in 16 bits. Weights that are computed are taken from a run.
    """
    weights = {
        "QLinearConv": [3],
        "MatMulIntegerToFloat": [1],
        "DynamicQuantizeMatMul": [1],
        "DynamicQuantizeLSTM": [1, 2],
    }
    read = [
        (node, node.input[k]) for node in model.graph.node for k in weights.get(node.op_type, ())
    ]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in {name for _, name in read})
    session = onnxruntime.InferenceSession(model.SerializeToString())
    found = []
    for node, name in read:
        (codes,) = session.run([name], sample)
        assert codes.dtype == np.int8, "uint8 weights are safe, but take the slow kernel"
        if node.op_type == "QLinearConv":  # The kernel reads each tap's channels in turn.
            codes = np.moveaxis(codes, 1, -1).reshape(len(codes), -1).T
        first, second = codes[..., :-1:2, :].astype(int), codes[..., 1::2, :]
        found.append(255 * np.abs(first + second).max())
    return found


KERNELS = {
    "convolutions": (
        """g (float[1, 3, 24, 24] x) => (float[1, 2, 48, 48] y) {
          a = Conv<pads = [1, 1, 1, 1]>(x, stem)
          b = Relu(a)
          c = Conv<pads = [1, 1, 1, 1], group = 2>(b, grouped)
          d = Relu(c)
          e = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(d, up)
          f = Relu(e)
          y = Conv(f, head)
        }""",
        {
            "stem": (66, 3, 3, 3),
            "grouped": (62, 33, 3, 3),
            "up": (62, 31, 4, 4),
            "head": (2, 31, 1, 1),
        },
        (1, 3, 24, 24),
        3,
    ),
    "attention": (
        """g (float[1, 600, 64] x) => (float[1, 600, 64] y) {
          y = com.microsoft.MultiHeadAttention<num_heads = 1, scale = 0.03>(x, x, x)
        }""",
        {},
        (1, 600, 64),
        1,
    ),
    "lstm": (
        """g (float[8, 1, 127] x) => (float[8, 1, 1, 128] y) {
          y = LSTM<hidden_size = 128>(x, w, r)
        }""",
        {
            name: np.random.default_rng(size).normal(0, 0.1, (1, 512, size))
            for name, size in [("w", 127), ("r", 128)]
        },
        (8, 1, 127),
        2,
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_no_pair_of_products_overflows_in_the_final_kernels(name, tmp_path):
    text, weights, shape, least_kernels = KERNELS[name]
    samples = gaussian(6, x=shape)
    result = qpasses.quantize(with_weights(text, **weights), inputs=samples)
    pairs = largest_pairs(as_deployed(result.to_proto(), tmp_path), samples[0])
    assert len(pairs) >= least_kernels
    assert max(pairs) <= np.iinfo(np.int16).max


@pytest.mark.parametrize("between", ["MaxPool<kernel_shape = [3, 3]>", "Sigmoid"])
def test_the_bias_makes_up_for_a_rounded_weight_whatever_comes_before(between):
    model = with_weights(
        f"""g (float[1, 64, 32, 32] x) => (float[1, 64, h, w] y) {{
          a = Conv<pads = [1, 1, 1, 1]>(x, first)
          b = {between}(a)
          [second] c = Conv(b, second)
          d = Conv(c, third)
          y = Conv(d, fourth)
        }}""",
        **dict.fromkeys(["first", "second", "third", "fourth"], (64, 64, 3, 3)),
    )
    samples = gaussian(8, x=(1, 64, 32, 32))
    result = qpasses.quantize(model, inputs=samples, min_snr=10)
    error = outputs(model, samples) - outputs(result.to_proto(), samples)
    channels = error.reshape(len(samples), 64, -1)
    assert "second" in forms(result)
    assert channels.mean((0, 2)).std() < 0.1 * channels.std()
