"""`compare` on small networks with a planted fault: it must name that layer, and say why."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import qpasses
from qpasses.base.errors import MismatchError, UsageError
from qpasses.base.options import Options
from qpasses.commands.compare import compared
from qpasses.quantization.blame import harm
from qpasses.quantization.blame.walk import Layer
from qpasses.runtime.client import Runtime
from qpasses.testing import parse_model
from qpasses.validation.alignment import values
from tests.support.command import run_command
from tests.support.float_networks import with_weights

WIDTH, DEPTH = 32, 4
SAMPLES = [
    {"x": np.random.default_rng(seed).normal(size=(24, WIDTH)).astype("f")} for seed in (1, 2)
]


class Network:
    """Residual blocks of MatMul, bias and Relu, in which any step can be swapped for another."""

    def __init__(self, dtype=np.float32):
        self.nodes, self.constants, self.dtype = [], [], dtype
        random = np.random.default_rng(0)
        self.weights = list(random.normal(size=(DEPTH, WIDTH, WIDTH)) / WIDTH**0.5)
        self.biases = list(random.normal(size=(DEPTH, WIDTH)) / 4)
        self.steps = {}

    def node(self, op, *inputs, name, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op, names, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def constant(self, array):
        array = np.asarray(array)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def rounded(self, x, most, name):
        codes = self.node("QuantizeLinear", x, most / 127, np.int8(0), name=f"{name}_q")
        return self.node("DequantizeLinear", codes, most / 127, np.int8(0), name=f"{name}_dq")

    def int8_weight(self, at, axis=0):
        scale = np.abs(self.weights[at]).max(axis) / 127
        codes = np.rint(self.weights[at] / scale).astype(np.int8)
        return self.node("DequantizeLinear", codes, scale, name=f"w{at}")

    def model(self):
        x = "x"
        for at in range(DEPTH):
            step = self.steps.get(f"fc{at}") or (lambda x, at=at: float_layer(self, x, at))
            active = self.node("Relu", step(x), name=f"relu{at}")
            x = self.node("Add", x, self.steps.get(f"relu{at}", str)(active), name=f"sum{at}")
        self.nodes[-1].output[0] = "y"
        dtype = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        ends = [[helper.make_tensor_value_info(name, dtype, ["n", WIDTH])] for name in "xy"]
        graph = helper.make_graph(self.nodes, "g", *ends, self.constants)
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])


def float_layer(net, x, at, weight=None):
    product = net.node("MatMul", x, weight or net.weights[at], name=f"fc{at}")
    return net.node("Add", product, net.biases[at], name=f"bias{at}")


def dynamic_layer(net, x, at):
    parts = [f"codes{at}", f"scale{at}", f"zero{at}"]
    net.nodes.append(helper.make_node("DynamicQuantizeLinear", [x], parts, f"quantize{at}"))
    scale = np.abs(net.weights[at]).max(0) / 63
    codes = np.rint(net.weights[at] / scale).astype(np.int8)
    sums = net.node("MatMulInteger", parts[0], codes, parts[2], name=f"fc{at}")
    floats = net.node("Cast", sums, to=TensorProto.FLOAT, name=f"cast{at}")
    scaled = net.node("Mul", net.node("Mul", floats, scale, name=f"a{at}"), parts[1], name=f"b{at}")
    return net.node("Add", scaled, net.biases[at], name=f"bias{at}")


def with_int8_weights(net):
    for at in range(DEPTH):
        net.steps[f"fc{at}"] = lambda x, at=at: float_layer(net, x, at, net.int8_weight(at))
    return net


def shuffled(model):
    """Hand the names of the values round, inputs and outputs too, so that each misleads."""
    graph = model.graph
    names = [name for node in graph.node for name in node.output if name != "y"]
    new = dict(zip(names, names[3:] + names[:3], strict=True)) | {"x": "in", "y": "out"}
    for node in graph.node:
        node.input[:] = [new.get(name, name) for name in node.input]
        node.output[:] = [new.get(name, name) for name in node.output]
    graph.input[0].name, graph.output[0].name = "in", "out"
    return model


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as started:
        yield started


@pytest.fixture
def compare(runtime, monkeypatch):
    monkeypatch.setattr("qpasses.commands.compare.compare_speed", lambda *_: {"error": "not timed"})

    def run(reference, candidate, inputs=SAMPLES, **keywords):
        models = (
            one.model() if isinstance(one, Network) else one for one in (reference, candidate)
        )
        options = Options.of("compare", inputs=inputs, **keywords)
        return compared(*models, options, runtime).report

    return run


def blamed(report):
    return [layer["node"] for layer in report["layers"]]


def test_equal_models_have_nothing_to_blame(compare):
    report = compare(Network(), shuffled(Network().model()), inputs=())
    assert (report["outputs"][0]["snr_db"], report["layers"]) == (300, [])
    assert "generated" in report["remarks"][-1]


@pytest.mark.parametrize("rename", [lambda model: model, shuffled])
@pytest.mark.parametrize("spoil", [lambda w: w * 1.05, lambda w: w * 3, lambda w: w.T, np.sign])
def test_a_wrong_layer_is_blamed_and_those_that_inherit_its_error_are_not(compare, spoil, rename):
    net = Network()
    net.weights[1] = spoil(net.weights[1])
    report = compare(Network(), rename(net.model()), inputs=SAMPLES[:1])
    (layer,) = report["layers"]
    assert (layer["node"], layer["reference_node"], layer["cause"]) == ("fc1", "fc1", None)
    assert layer["snr_db"] == pytest.approx(report["outputs"][0]["snr_db"], abs=0.01)


@pytest.mark.parametrize("rename", [lambda model: model, shuffled])
def test_a_clipped_range_stands_out_among_quantized_layers(compare, rename):
    net = with_int8_weights(Network())
    for at in range(DEPTH):
        net.steps[f"relu{at}"] = lambda x, at=at: net.rounded(x, 0.3 if at == 1 else 9, f"r{at}")
    worst, *others = compare(Network(), rename(net.model()))["layers"]
    assert (worst["node"], worst["cause"]) == ("r1_q", "a clipped range")
    assert len(others) == 2 * DEPTH - 1
    assert min(layer["snr_db"] for layer in others) > worst["snr_db"] + 20


def test_a_relu_folded_into_a_quantizer_is_no_clipping(compare):
    net, grid = Network(), (0.04, np.uint8(0))

    def folded(x):
        codes = net.node("QuantizeLinear", float_layer(net, x, 1), *grid, name="folded")
        return net.node("DequantizeLinear", codes, *grid, name="back")

    net.steps["fc1"] = folded
    model = net.model()
    relu = next(node for node in model.graph.node if node.name == "relu1")
    relu.op_type = "Identity"
    (layer,) = compare(Network(), model)["layers"]
    assert layer["cause"] != "a clipped range"


def test_harm_is_judged_at_the_outputs(compare):
    def network():
        net = Network()
        net.steps["relu0"] = lambda x: net.node("Mul", x, 1e-3, name="hush")
        return net

    net = network()
    net.weights[0], net.weights[2] = net.weights[0] * 1.5, net.weights[2] * 1.02
    first, second = compare(network(), net)["layers"]
    assert (first["node"], second["node"]) == ("fc2", "fc0")
    assert first["local_snr_db"] > second["local_snr_db"]


def test_a_per_tensor_weight(compare):
    reference, net = Network(), with_int8_weights(Network())
    for one in (reference, net):
        one.weights[3][:, 5] *= 60
    net.steps["fc3"] = lambda x: float_layer(net, x, 3, net.int8_weight(3, axis=None))
    worst = compare(reference, net)["layers"][0]
    assert (worst["node"], worst["cause"]) == ("fc3", "a per-tensor weight")


def test_an_outlier_channel(compare):
    reference, net = Network(), Network()
    for one in (reference, net):
        one.biases[1][7], one.weights[2][7], one.weights[3][7] = 200, 0, 0
    net.steps = {f"fc{at}": lambda x, at=at: dynamic_layer(net, x, at) for at in range(3)}
    worst, *others = compare(reference, shuffled(net.model()))["layers"]
    assert (worst["node"], worst["cause"]) == ("fc2", "an outlier channel")
    assert "channel 7 " in worst["evidence"]
    assert {layer["node"] for layer in others} == {"fc0", "fc1"}


@pytest.mark.parametrize("masked", [-1e4, -3.4e38, -np.inf])
def test_a_quantized_mask(compare, masked):
    def attending(net, then):
        def step(x):
            scores = net.node("Add", x, np.where(np.arange(WIDTH) < 20, 0, masked), name="mask")
            weights = net.node("Softmax", then(scores), name="softmax")
            return net.node("Mul", weights, 20.0, name="gain")

        net.steps["relu1"] = step
        return net

    net = with_int8_weights(Network())
    attending(net, lambda scores: net.rounded(scores, -masked, "scores"))
    worst = compare(attending(Network(), str), shuffled(net.model()))["layers"][0]
    assert (worst["node"], worst["cause"]) == ("scores_q", "a quantized mask")


@pytest.mark.parametrize("spread", [0.2, 2.0])
def test_smoothing_is_no_fault(compare, spread):
    def network(factors):
        net = Network()
        net.weights[1], net.biases[1] = net.weights[1] / factors, net.biases[1] / factors
        after = net.weights[0] * factors[:, None]
        net.steps["relu1"] = lambda x: net.node("MatMul", x, after, name="after")
        return net

    net = network(np.exp(np.linspace(-spread, spread, WIDTH)))
    net.weights[3] = net.weights[3] * 1.01
    assert blamed(compare(network(np.ones(WIDTH)), net)) == ["fc3"]


def test_a_rotation_is_no_fault(compare):
    net, factors = Network(), np.exp(np.linspace(-0.3, 0.3, WIDTH))
    rotation, _ = np.linalg.qr(np.random.default_rng(3).normal(size=(WIDTH, WIDTH)))
    net.weights[2] = rotation.T @ (net.weights[2] / factors[:, None])

    def rotated(x):
        turned = net.node(
            "MatMul", net.node("Mul", x, factors, name="smooth"), rotation, name="turn"
        )
        return float_layer(net, turned, 2, net.int8_weight(2))

    net.steps["fc2"] = rotated
    (layer,) = compare(Network(), net)["layers"]
    assert layer["node"] == "fc2"
    assert layer["local_snr_db"] > 40


def test_a_scale_for_each_token_is_no_fault(compare):
    def per_token(x):
        sizes = net.node("Abs", x, name="sizes")
        peaks = net.node("ReduceMax", sizes, [-1], name="peaks")
        unit = net.node("Mul", x, net.node("Reciprocal", peaks, name="inverse"), name="unit")
        product = net.node("MatMul", net.rounded(unit, 1.0, "codes"), net.weights[2], name="fc2")
        scaled = net.node("Mul", product, peaks, name="scaled")
        return net.node("Add", scaled, net.biases[2], name="bias2")

    net = Network()
    net.steps["fc2"] = per_token
    (layer,) = compare(Network(), net)["layers"]
    assert layer["node"] == "fc2"
    assert layer["local_snr_db"] > 40


def test_a_layer_on_codes_does_not_inherit_their_clipping(compare):
    reference, net = Network(), Network()

    def on_codes(x):
        grid = 0.5 / 127, np.uint8(128)
        scale = np.abs(net.weights[1]).max() / 63
        weight = np.rint(net.weights[1] / scale).astype(np.int8), scale, np.int8(0)
        codes = net.node("QuantizeLinear", x, *grid, name="narrow")
        result = 2 / 127, np.uint8(128)
        codes = net.node("QLinearMatMul", codes, *grid, *weight, *result, name="fc1")
        return net.node("DequantizeLinear", codes, *result, name="back")

    net.steps["fc1"] = on_codes
    reference.steps["fc1"] = lambda x: reference.node("MatMul", x, net.weights[1], name="fc1")
    quantizer, layer = compare(reference, net)["layers"]
    assert (quantizer["node"], quantizer["cause"]) == ("narrow", "a clipped range")
    assert layer["node"] == "fc1"
    assert layer["local_snr_db"] > 30 > 10 > quantizer["local_snr_db"]


def test_float16_with_float16_inputs_and_outputs():
    report = qpasses.compare(Network().model(), Network(np.float16).model(), inputs=SAMPLES).report
    assert report["benchmark"]["shapes"] == {"x": [24, WIDTH]}
    assert 55 < report["outputs"][0]["snr_db"] < 80
    assert min(layer["snr_db"] for layer in report["layers"]) > 55


def test_a_node_that_only_moves_float16_numbers_adds_nothing(compare):
    reference, net = Network(), Network(np.float16)
    for one in (reference, net):
        one.steps["relu1"] = lambda x, one=one: one.node("Neg", x, name="flip")
    assert set(blamed(compare(reference, net))) == {
        f"{kind}{at}" for kind in ("fc", "sum") for at in range(DEPTH)
    }


def test_errors_that_only_act_together_are_owned_up_to(compare):
    def network(first, second):
        net = Network()

        def step(x):
            gates = (net.node("Mul", x, gain, name=f"gate{at}") for at, gain in enumerate(gains))
            return net.node("Mul", *gates, name="both")

        gains, net.steps["relu1"] = (first, second), step
        return net

    assert "account for little" in compare(network(0.0, 0.0), network(1.5, 2.5))["remarks"][0]
    assert compare(network(1.0, 2.0), network(1.5, 2.5))["remarks"] == []


def test_a_float16_overflow(compare):
    def network(dtype):
        net = Network(dtype)

        def step(x):
            large = net.node("Mul", net.node("Mul", x, 1e3, name="up"), 1e3, name="over")
            return net.node("Div", net.node("Div", large, 1e3, name="down"), 1e3, name="back")

        net.steps["relu1"] = step
        return net

    worst, second, *_ = compare(network(np.float32), network(np.float16))["layers"]
    assert (worst["node"], worst["cause"]) == ("over", "a float16 overflow")
    assert second["snr_db"] > 39


def test_layers_in_the_branch_that_is_taken(compare):
    def branching(net):
        model = net.model()
        graph = model.graph
        body = helper.make_graph(graph.node, "then", [], graph.output, graph.initializer)
        other = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "else", [], graph.output)
        nodes = [
            helper.make_node("Size", ["x"], ["size"]),
            helper.make_node("Cast", ["size"], ["on"], to=TensorProto.BOOL),
            helper.make_node("If", ["on"], ["z"], then_branch=body, else_branch=other),
        ]
        result = onnx.ValueInfoProto(name="z", type=graph.output[0].type)
        graph.CopyFrom(helper.make_graph(nodes, "g", graph.input, [result]))
        return model

    net = Network()
    net.weights[2] = net.weights[2] * 1.1
    assert blamed(compare(branching(Network()), branching(net))) == ["fc2"]


def test_a_branch_whose_names_another_uses_is_one_layer(compare):
    def model(gain):
        branches = f"""<then_branch = a () => (float[n, 32] t) {{ t = Elu<alpha = {gain}>(x) }},
                       else_branch = b () => (float[n, 32] t) {{ t = Neg(x) }}>"""
        return parse_model(
            f"""g (float[n, 32] x) => (float[n, 32] y, float[n, 32] z) <bool on = {{1}}> {{
              [first] y = If(on) {branches}
              [second] z = If(on) {branches}
            }}"""
        )

    assert sorted(blamed(compare(model(1.0), model(1.5)))) == ["first", "second"]


def test_the_sample_that_shows_the_fault_is_used_even_from_disk(compare, monkeypatch):
    monkeypatch.setattr(values, "_MEMORY_BYTES", 0)
    monkeypatch.setattr(values, "_SMALL_BYTES", 0)
    net = Network()
    net.steps["relu2"] = lambda x: net.node("Min", x, 20.0, name="cap")
    loud = {"x": SAMPLES[0]["x"] * 30}
    report = compare(Network(), net, inputs=[SAMPLES[0], loud, SAMPLES[1]])
    assert (blamed(report), report["worst_sample"]) == (["cap"], 1)


def test_memory_does_not_grow_with_the_samples(compare, tmp_path):
    np.savez(tmp_path / "large.npz", x=np.ones((4096, WIDTH), "f"))
    peaks = []
    for count in (2, 2, 30):
        tracemalloc.start()
        compare(Network(), Network(), inputs=[tmp_path / "large.npz"] * count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_a_quiet_culprit_is_found_among_more_layers_than_runs():
    layers = [Layer(None, 1e-2 / (1 + at), None, 1) for at in range(400)]
    culprit, runs = layers[333], []

    def measure(group):
        runs.append(group)
        return harm.Harm(sum(0.5 if layer is culprit else layer.noise / 10 for layer in group))

    weighed = harm.harms(layers, measure, 42)
    assert len(runs) == 42
    assert max(layers, key=lambda layer: weighed[layer].noise) is culprit
    assert weighed[culprit] == harm.Harm(0.5)


def test_a_language_model_is_ranked_and_held_by_kl(compare):
    def language_model(net):
        table = np.random.default_rng(4).normal(size=(50, WIDTH))
        embedded = net.node("Gather", table, "ids", name="embed")
        model = net.model()
        graph = model.graph
        graph.node.insert(1, helper.make_node("Identity", [embedded], ["x"]))
        graph.node.append(helper.make_node("MatMul", ["y", "head"], ["logits"]))
        graph.initializer.append(numpy_helper.from_array(table.T.astype("f") / 8, "head"))
        graph.input[0].CopyFrom(helper.make_tensor_value_info("ids", TensorProto.INT64, [1, "n"]))
        graph.output[0].CopyFrom(helper.make_tensor_value_info("logits", 1, [1, "n", 50]))
        return model

    net = Network()
    net.weights[0], net.weights[3] = net.weights[0] * 1.01, net.weights[3] * 1.5
    models, inputs = map(language_model, (Network(), net)), [np.arange(50)]
    with pytest.raises(MismatchError, match=r"'logits' has a KL of .* node 'fc3'") as missed:
        compare(*models, inputs=inputs, max_kl=1e-3)
    report = missed.value.report
    assert report["layers"][0]["kl"] == pytest.approx(report["outputs"][0]["kl"], rel=0.2)


def test_a_bias_that_moved_to_a_later_node_is_no_fault(compare):
    net, reference = Network(), Network()
    for one in (net, reference):
        one.biases[1] = one.biases[1] / 3
    net.weights[1] = net.weights[1] + np.random.default_rng(5).normal(size=(WIDTH, WIDTH)) / 25

    def step(x):
        product = net.node("MatMul", x, net.weights[1], name="fc1")
        return net.node("Sum", product, net.biases[1], name="fused")

    net.steps["fc1"] = step
    assert blamed(compare(reference, net)) == ["fc1"]


def test_a_kl_budget_needs_logits(compare):
    with pytest.raises(UsageError, match="needs a language model's logits"):
        compare(Network(), Network(), max_kl=0.1)


def test_only_a_missed_budget_fails_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("qpasses.commands.compare.compare_speed", lambda *_: {"error": "not timed"})
    net = Network()
    net.weights[1] = net.weights[1] * 1.5
    paths, report = [tmp_path / "a.onnx", tmp_path / "b.onnx"], tmp_path / "report.json"
    for path, one in zip(paths, (Network(), net), strict=True):
        onnx.save(one.model(), path)
    assert qpasses.compare(*paths, inputs=SAMPLES, min_snr=5).report["budget"] == {"min_snr": 5}
    run = run_command(capsys, "compare", *paths, "--min-snr", "40", "--report", report)
    assert run.code == 1
    assert "below 40 dB; node 'fc1' does the most harm" in run.err
    assert blamed(json.loads(report.read_text())) == ["fc1"]


def test_a_full_temporary_folder_costs_only_the_layers(compare, monkeypatch):
    def full():
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("qpasses.validation.alignment.values._MEMORY_BYTES", 0)
    monkeypatch.setattr("qpasses.validation.alignment.values._SMALL_BYTES", 0)
    monkeypatch.setattr("qpasses.model.shelved.Scratch", full)
    report = compare(Network(), with_int8_weights(Network()))
    assert report["outputs"]
    assert not report["layers"]
    assert any("No space left" in remark for remark in report["remarks"])


def test_the_budget_holds_for_scores_beside_boxes(compare):
    def detector(gain, pixels=100):
        return with_weights(
            f"""g (float[n, {WIDTH}] x) => (float[n, 8] y) {{
              [box] boxes = MatMul(x, pixels) logits = MatMul(x, w) scores = Sigmoid(logits)
              [score] kept = Mul(scores, gain)
              y = Concat<axis = 1>(boxes, kept)
            }}""",
            pixels=np.full((WIDTH, 4), pixels),
            w=(WIDTH, 4),
            gain=gain,
        )

    with pytest.raises(
        MismatchError, match=r"in channels 4 to 7.*'score' does the most harm"
    ) as missed:
        compare(detector(1), detector(0, pixels=101), min_snr=20)
    assert missed.value.report["outputs"][0]["snr_db"] > 39
