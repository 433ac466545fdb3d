"""The onnxruntime-arm target. `python -m tools.check_arm` runs its results on ARM's kernels."""

import onnx
import pytest

import qpasses
from tests.runtimes.forms import FORMS

BY_NAME = {form.name: form for form in FORMS}
INT8, UINT8 = onnx.TensorProto.INT8, onnx.TensorProto.UINT8


def code_types(name, target, **options):
    result = qpasses.optimize(BY_NAME[name].model(), target=target, **options).to_proto()
    return {tensor.data_type for tensor in result.graph.initializer} & {INT8, UINT8}


@pytest.mark.parametrize("name", ["Q/DQ Conv, uint8 x uint8", "Conv, Sigmoid, int8"])
def test_arm_gets_int8_where_x86_gets_uint8(name):
    assert code_types(name, "onnxruntime-arm") == {INT8}
    assert UINT8 in code_types(name, "onnxruntime")


def test_the_last_step_can_be_disabled():
    name = "Q/DQ Conv, uint8 x uint8"
    assert UINT8 in code_types(name, "onnxruntime-arm", disable=["activations_to_int8"])
