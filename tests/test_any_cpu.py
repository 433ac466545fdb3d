"""Each command, on uint8 by int8 products that saturate. CI runs this with `--other-cpu` too."""

import numpy as np
import pytest

import qpasses
from qpasses.testing import parse_model
from tests.support.float_networks import gaussian, with_weights

LARGEST = ", ".join(["127"] * 16 + ["-128"] * 16)
SIGNATURE = f"(float[n,8] x) => (float[n,4] y) <int8[8,4] w = {{{LARGEST}}}, float s = {{0.01}}>"
SIGNED = f"""g {SIGNATURE} {{
  same = Identity(x)
  codes, scale, zero = DynamicQuantizeLinear(same)
  sums = MatMulInteger(codes, w, zero)
  wide = Cast<to = 1>(sums)
  both = Mul(scale, s)
  y = Mul(wide, both)
}}"""
IN_FLOAT = f"""g {SIGNATURE} {{
  real = DequantizeLinear(w, s)
  y = MatMul(x, real)
}}"""
IN_A_BRANCH = """g (float[n, 512] x) => (float[n, 512] y) {
  size = Size(x)  any = Cast<to = 9>(size)
  y = If(any) <
    then_branch = t () => (float[n, 512] a) { a = MatMul(x, w) },
    else_branch = e () => (float[n, 512] b) { b = Neg(x) }>
}"""


@pytest.mark.parametrize("target", ["generic", "onnxruntime", "qdq"])
def test_optimize_and_verify(target):
    result = qpasses.optimize(parse_model(SIGNED), target=target)
    assert result.report["rules"]
    qpasses.verify(parse_model(SIGNED), result.to_proto())


def test_compare_measures_the_model_and_not_the_host():
    samples = [{"x": np.linspace(0, 1, 32, dtype=np.float32).reshape(4, 8)[::-1, ::-1]}]
    report = qpasses.compare(parse_model(IN_FLOAT), parse_model(SIGNED), inputs=samples).report
    assert report["outputs"][0]["snr_db"] > 30


def test_quantize_inside_a_branch():
    model = with_weights(IN_A_BRANCH, w=(512, 512))
    assert qpasses.quantize(model, inputs=gaussian(8, x=(64, 512))).report["forms"]


def test_quantize_for_integer_hardware():
    model = with_weights("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=(64, 64))
    result = qpasses.quantize(model, inputs=gaussian(8, x=(64, 64)), target="integer", min_snr=30)
    assert result.report["outputs"][0]["snr_db"] > 30


def test_a_disabled_rule_is_not_reported_as_applied():
    model = with_weights(IN_A_BRANCH, w=(512, 512))
    result = qpasses.quantize(model, inputs=gaussian(8, x=(64, 512)), disable=["quantize_matmul"])
    assert not result.report.get("forms")
