"""`quantize` for OpenVINO, tract and OpenCV."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import qpasses
from qpasses.runtime.program import Program
from tests.runtimes.test_forms import runtime
from tests.support.float_networks import WIDTH, gaussian, outlier_block, with_weights

KERNELS = """
import sys, openvino
compiled = openvino.Core().compile_model(sys.argv[1], "CPU")
for op in compiled.get_runtime_model().get_ops():
    kind = op.get_rt_info()["layerType"].astype(str)
    if kind in ("Convolution", "FullyConnected"):
        print(kind, op.get_input_element_type(0).get_type_name())
"""


def kernels(result, folder, isa):
    """Count the layers of OpenVINO's execution graph, by the type of their input."""
    (path := folder / "model.onnx").write_bytes(result.to_proto().SerializeToString())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENVINO_TELEMETRY_OPTOUT", "1")
        patch.setenv("ONEDNN_MAX_CPU_ISA", isa)
        listed = subprocess.check_output([sys.executable, "-c", KERNELS, path], text=True)
    return Counter(listed.splitlines())


def snr(model, result, sample):
    (wanted,) = runtime("onnxruntime").run(Program.of(model), [sample])
    (got,) = runtime("openvino").run(Program.of(result.to_proto()), [sample])
    return 20 * np.log10(np.linalg.norm(wanted["y"]) / np.linalg.norm(got["y"] - wanted["y"]))


def test_matmuls_become_integer_convolutions_that_are_right_for_any_number_of_rows(tmp_path):
    model, samples = outlier_block(), gaussian(12, x=(1, 256, WIDTH))
    result = qpasses.quantize(model, inputs=samples, target="openvino", min_snr=25)
    assert kernels(result, tmp_path, "AVX2")["Convolution u8"] == 2
    assert result.report["after"]["ops"]["Transpose"] == 2
    for shape in ((1, 1, WIDTH), (3, 5, WIDTH)):
        assert snr(model, result, gaussian(1, 1, x=shape)[0]) > 23
    empty = {"x": np.zeros((2, 0, WIDTH), np.float32)}
    (got,) = runtime("openvino").run(Program.of(result.to_proto()), [empty])
    assert got["y"].shape == (2, 0, WIDTH)


def test_with_vnni_a_matmul_stays_one():
    options = {"target": "openvino", "min_snr": 25, "cpu": "vnni"}
    result = qpasses.quantize(outlier_block(), inputs=gaussian(12, x=(1, 64, WIDTH)), **options)
    operators = result.report["after"]["ops"]
    assert operators["QuantizeLinear"] == 2
    assert "Conv" not in operators


def test_codes_pass_through_any_activation_and_one_position_is_right(tmp_path):
    model = with_weights(
        """g (float[n, 63, length] x) => (float[n, 64, length] y) {
          a = Conv<pads = [1, 1]>(x, first)
          b = HardSwish(a)
          y = Conv<pads = [1, 1]>(b, second)
        }""",
        first=np.random.default_rng(0).normal(0, 0.1, (128, 63, 3))
        * np.geomspace(0.1, 3, 128)[:, None, None],
        second=(64, 128, 3),
    )
    result = qpasses.quantize(model, inputs=gaussian(12, x=(1, 63, 200)), target="openvino")
    assert kernels(result, tmp_path, "AVX2") == {"Convolution u8": 2}
    assert "halve_filters" not in result.report["rules"]
    assert snr(model, result, gaussian(1, 1, x=(1, 63, 1))[0]) > 20


def test_a_residual_sum_is_fused_into_its_integer_convolution(tmp_path):
    block = "a{0} = Conv({1}, w{0}) r{0} = Relu(a{0}) b{0} = Conv(r{0}, v{0}) "
    block += "s{0} = Add(b{0}, {1}) x{0} = Relu(s{0}) "
    model = with_weights(
        f"""g (float[1, 128, 32, 32] x) => (float[1, 128, 32, 32] y) {{
          {block.format(1, "x")} {block.format(2, "x1")} y = Conv(x2, last)
        }}""",
        **dict.fromkeys(["w1", "v1", "w2", "v2", "last"], (128, 128, 1, 1)),
    )
    samples = gaussian(8, x=(1, 128, 32, 32))
    result = qpasses.quantize(model, inputs=samples, target="openvino")
    assert kernels(result, tmp_path, "AVX2") == {"Convolution u8": 5}
    assert result.report["rules"]["quantize_skip"] == 2
    assert str(result.report).count("is right there") == 1
    assert snr(model, result, gaussian(1, 1, x=(1, 128, 32, 32))[0]) > 25


def test_a_classifier_computes_one_position_whatever_its_batch():
    model = with_weights(
        """g (float[n, t, 512] x) => (float[n, 512] y) <int64 first = {0}> {
          up = MatMul(x, wide)  active = Relu(up)  down = MatMul(active, narrow)
          y = Gather<axis = 1>(down, first)
        }""",
        wide=(512, 2048),
        narrow=(2048, 512),
    )
    result = qpasses.quantize(model, inputs=gaussian(12, x=(32, 4, 512)), target="openvino")
    assert result.report["rules"]["compute_one_position"] == 1
    assert result.report["after"]["ops"]["Conv"] == 2


@pytest.mark.parametrize("target", ["opencv", "tract"])
def test_where_codes_are_slower_only_a_wish_for_size_is_granted(target):
    model = with_weights(
        "g (float[8,128] x) => (float[8,256] y) { y = MatMul(x, w) }", w=(128, 256)
    )
    options = {"inputs": gaussian(12, x=(8, 128)), "target": target}
    assert qpasses.quantize(model, **options).report["after"]["ops"] == {"MatMul": 1}
    small = qpasses.quantize(model, weights="int8", **options)
    assert small.to_proto().ByteSize() < model.ByteSize() / 3
    assert "QuantizeLinear" not in small.report["after"]["ops"]
