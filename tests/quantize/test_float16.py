"""A float16 model is widened before it is quantized, and that step is validated too."""

import numpy as np
import onnx
import pytest

import qpasses
from qpasses.runtime.client import Runtime
from qpasses.runtime.program import Program
from qpasses.testing import parse_model
from qpasses.validation.alignment.elsewhere import cut_at_steps
from qpasses.validation.alignment.numbering import Numbering
from qpasses.validation.pieces.pair import Pair
from qpasses_rules.quantize import halves


def deep_network():
    """Rounding to float16 adds up over these layers to more than any one piece may have."""
    layer = """m{0} = MatMul(x{0}, w{0})  big{0} = Mul(m{0}, k)  s{0} = Sin(big{0})
      t{0} = Transpose(s{0})  x{1} = Transpose(t{0}) """  # onnxruntime rounds before these two.
    layers = "".join(layer.format(at, at + 1) for at in range(20))
    signature = "(int64[n] ids) => (float16[n, 64] x20)"
    model = parse_model(f"g {signature} {{ x0 = Gather(table, ids)  {layers} }}", 17)
    rng = np.random.default_rng(0)
    stored = {"k": 3, "table": rng.normal(0, 1, (32, 64))} | {
        f"w{at}": rng.normal(0, 1 / 8, (64, 64)) for at in range(20)
    }
    for name, array in stored.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float16(array), name))
    return model


SAMPLES = [{"ids": ids} for ids in np.arange(32).reshape(8, 4)]


def test_rounding_that_adds_up_with_depth_is_no_alarm():
    report = qpasses.quantize(deep_network(), inputs=SAMPLES, min_snr=5).report
    assert report["rules"]["widen_float16"] > 12
    assert report["validation"]["status"] == "close"


def test_a_constant_that_is_widened_wrongly_is_found(monkeypatch):
    monkeypatch.setitem(halves._MEANT, 3.0, 3.1)
    with pytest.raises(qpasses.MismatchError, match="widen_float16"):
        qpasses.quantize(deep_network(), inputs=SAMPLES, min_snr=5)


def test_another_runtime_is_checked_layer_by_layer():
    program, findings = Program.of(deep_network()), []
    with Runtime() as runtime:
        pair = Pair(program, program, cut_at_steps, runtime, runtime, Numbering())
        pair.check_on(SAMPLES[:1], findings)
    assert {f"m{at}" for at in range(20)} <= {finding.value for finding in findings}
