"""A layer that we move onto the uint8 x int8 kernel must not saturate there."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from qpasses.testing import parse_model
from qpasses_rules.targets.onnxruntime.analysis.saturation import codes_of, mixed_layers, products
from tests.support.qdq_networks import inferred
from tests.support.running import outputs_of
from tests.support.speed import for_onnxruntime, integer_kernels, on_x86

# Two readers keep onnxruntime from making the activation uint8, so the original runs in float.
TWO_READERS = """g (float[16,64] x) => (float[16,32] y, float[16,64] twice)
    <float s = {0.1}, int8 z = {ZERO}, int8[64,32] w = {...}, float ws = {0.01}, float t = {0.5}> {
    q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  b = DequantizeLinear(w, ws)
    m = MatMul(a, b)  p = QuantizeLinear(m, t)  y = DequantizeLinear(p, t)
    sum = Add(a, a)  r = QuantizeLinear(sum, t, z)  twice = DequantizeLinear(r, t, z) }"""
STEP = 0.5
BIASED = "c = DequantizeLinear(n, ns)  m = Gemm(a, b, c)"

SHARED_WEIGHT = """g (int8[16,64] x) => (int32[16,64] y, float[64,64] v) <int8[64,64] w = {...}> {
    y = MatMulInteger(x, w)  v = Cast<to = 1>(w) }"""

RUN_EACH = """
import sys, numpy, onnxruntime
for path in sys.argv[1:]:
    session = onnxruntime.InferenceSession(path)
    numpy.save(path + ".y.npy", session.run(None, {"x": numpy.load(path + ".x.npy")})[0])
"""


def sample(spread):
    return np.random.default_rng(0).normal(0, spread, (16, 64)).astype(np.float32)


def optimized(zero_point, spread, **options):
    model = parse_model(TWO_READERS.replace("ZERO", str(zero_point)))
    return for_onnxruntime(model, inputs=[{"x": sample(spread)}], **options)


def weight_type(result):
    (product,) = products(inferred(result.to_proto()))
    return product.stored.dtype.name


def test_small_codes_keep_the_quick_kernel():
    result = optimized(zero_point=-100, spread=1)
    assert weight_type(result) == "INT8"
    assert "choose_weight_signedness" not in result.report["rules"]


def test_large_codes_are_mirrored_and_keep_the_quick_kernel():
    result = optimized(zero_point=100, spread=1)
    assert weight_type(result) == "INT8"
    assert result.report["rules"]["choose_weight_signedness"] == 1
    assert result.report["validation"]["status"] == "exact"


@on_x86
def test_a_mirrored_layer_keeps_its_bias_and_its_kernel():
    text = TWO_READERS.replace("ZERO", "100").replace("m = MatMul(a, b)", BIASED)
    model = parse_model(text.replace("<", "<int32[32] n = {...}, float ns = {0.001}, ", 1))
    result = for_onnxruntime(model, inputs=[{"x": sample(1)}])
    assert result.report["rules"]["choose_weight_signedness"] == 1
    assert integer_kernels(result.to_proto()) == 1
    assert result.report["validation"]["deployed"][0]["result"] < 0.01


def test_a_pooled_activation_is_not_mirrored():
    """QLinearGlobalAveragePool refuses a negative scale."""
    pooled = """k = QuantizeLinear(x, s, z)  image = DequantizeLinear(k, s, z)
        mean = GlobalAveragePool(image)  flat = Flatten(mean)  q = QuantizeLinear(flat, s, z)"""
    text = TWO_READERS.replace("ZERO", "100").replace("q = QuantizeLinear(x, s, z)", pooled)
    model = parse_model(text.replace("float[16,64] x", "float[16,64,1,1] x"))
    result = for_onnxruntime(model, inputs=[{"x": sample(1)[..., None, None]}])
    assert weight_type(result) == "UINT8"


def test_codes_after_a_clamp_are_not_mirrored():
    """onnxruntime would drop the Clip. The float layer keeps it from moving onto the codes."""
    clamped = "h = Gemm(x, real)  c = Clip(h, low, high)  q = QuantizeLinear(c,"
    text = TWO_READERS.replace("ZERO", "100").replace("q = QuantizeLinear(x,", clamped)
    constants = "<float[64,64] real = {...}, float low = {-0.5}, float high = {2}, "
    result = for_onnxruntime(
        parse_model(text.replace("<", constants, 1)), inputs=[{"x": sample(1)}]
    )
    assert weight_type(result) == "UINT8"
    assert "part_new_hazards" not in result.report["rules"]


def test_a_weight_that_callers_may_replace_becomes_uint8():
    text = TWO_READERS.replace("ZERO", "0").replace(" x)", " x, int8[64,32] w)", 1)
    model = parse_model(text.replace("float ws = {0.01}", "float[32] ws = {...}"))
    (layer,) = mixed_layers(inferred(for_onnxruntime(model).to_proto()))
    assert codes_of(layer.weight).dtype.name == "UINT8"


def test_a_layer_as_pytorch_exports_it_was_on_the_kernel_and_keeps_its_weight():
    model = parse_model("""g (uint8[1,64,4,4] x) => (uint8[1,32,4,4] y) <float s = {0.5},
        int8[32,64,1,1] w = {...}, int32[32] n = {...}, int64[1] one = {1}, float ns = {0.25},
        float t = {500}> {
        zeros = ConstantOfShape<value = int32[1] {0}>(one)  nz = Cast<to = 6>(zeros)
        a = DequantizeLinear(x, s)  b = DequantizeLinear(w, s)  c = DequantizeLinear(n, ns, nz)
        m = Conv(a, b, c)  y = QuantizeLinear(m, t) }""")
    report = for_onnxruntime(model).report
    assert report["before"]["integer_layers"] == 1
    assert "choose_weight_signedness" not in report["rules"]


def test_codes_at_both_ends_get_a_uint8_weight():
    result = optimized(zero_point=0, spread=9)
    assert weight_type(result) == "UINT8"
    assert len(result.report["kept_from_saturating"]) == 1
    inputs = [{"x": sample(9)}]
    again = for_onnxruntime(result.to_proto(), inputs=inputs, verify=False)
    assert not again.report["rules"]


def test_a_weight_that_another_node_reads_becomes_uint8_at_load():
    result = for_onnxruntime(parse_model(SHARED_WEIGHT)).to_proto()
    (matmul,) = (node for node in inferred(result) if node.op_type == "MatMulInteger")
    assert [one.dtype.name for one in matmul.inputs[:2]] == ["UINT8", "UINT8"]
    assert sum(list(one.dims) == [64, 64] for one in result.graph.initializer) == 1


@on_x86
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("qemu-x86_64"), reason="no qemu")
def test_on_a_processor_that_saturates(tmp_path):
    runs = {}
    for zero_point, spread in (100, 1), (0, 9):
        for disabled in [], ["choose_weight_signedness"]:
            path = tmp_path / f"{len(runs)}.onnx"
            optimized(zero_point, spread, verify=False, disable=disabled).save(path)
            np.save(f"{path}.x.npy", sample(spread))
            runs[path] = not disabled, outputs_of(onnx.load(path), x=sample(spread))["y"]
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", RUN_EACH, *runs]
    subprocess.run(command, check=True, capture_output=True)
    for path, (guarded, exact) in runs.items():
        assert (np.abs(np.load(f"{path}.y.npy") - exact).max() <= STEP) == guarded
