"""`verify` with the candidate on another runtime."""

import os
import sys

import pytest

import qpasses
from tests.runtimes.forms import FORMS

BY_NAME = {form.name: form for form in FORMS}


def verify(form, candidate, runtime):
    original = BY_NAME[form].model()
    inputs = [BY_NAME[form].sample()]
    return qpasses.verify(original, candidate or original, runtime=runtime, inputs=inputs)


@pytest.mark.parametrize(
    ("runtime", "form", "complaint"),
    [
        ("openvino", "QLinearMul", "the models differ.*QLinearMul"),
        ("tract", "QGemm, uint8 x int8", "QGemm. is refused by tract.*--target tract"),
        ("opencv", "Conv, Sigmoid, int8", "Sigmoid, is off by .* on opencv.*--target opencv"),
    ],
)
def test_a_fault_is_reported_and_the_target_cures_it(
    runtime, form, complaint, tmp_path, monkeypatch
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(qpasses.MismatchError, match=complaint):
        verify(form, None, runtime)
    lowered = qpasses.optimize(BY_NAME[form].model(), target=runtime, verify=False).to_proto()
    report = verify(form, lowered, runtime).report
    assert report["runtime"] == runtime
    assert report["validation"]["status"] in ("exact", "close")


def test_float16_scales_in_tracts_4_bit_kernel_are_rounding():
    report = verify("MatMulNBits, 4 bits", None, "tract").report
    assert report["validation"]["status"] == "close"


def test_telemetry_is_off_before_openvino_is_imported_and_only_in_the_child(tmp_path, monkeypatch):
    """A stand-in takes OpenVINO's place, so that even a failure of this test sends nothing."""
    (tmp_path / "openvino.py").write_text(
        "import os\nraise RuntimeError('opt-out: ' + os.environ['OPENVINO_TELEMETRY_OPTOUT'])"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT", raising=False)
    with pytest.raises(qpasses.UnverifiedError, match="opt-out: 1"):
        verify("int8 pair", None, "openvino")
    assert "OPENVINO_TELEMETRY_OPTOUT" not in os.environ
    assert "openvino" not in sys.modules


def test_a_runtime_that_is_not_installed_is_named_with_its_package(monkeypatch):
    monkeypatch.setattr(
        "qpasses.runtime.client.find_spec", lambda name: name == "onnxruntime" or None
    )
    with pytest.raises(qpasses.UnverifiedError, match="pip install opencv-python-headless"):
        verify("int8 pair", None, "opencv")


def test_a_misspelled_runtime_is_a_usage_error():
    with pytest.raises(qpasses.UsageError, match="did you mean openvino"):
        verify("int8 pair", None, "openvin")
