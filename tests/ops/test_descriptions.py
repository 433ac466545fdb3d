"""The descriptions agree with the schemas of onnx and onnxruntime."""

import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_state

from qpasses import RuleError, ops

SCHEMAS = {
    f"{schema.domain}.{schema.name}".lstrip("."): schema
    for schema in sorted(onnxruntime_state.get_all_operator_schema(), key=lambda s: s.since_version)
}
SUFFIXES = {"Single": "", "Optional": "?", "Variadic": "*"}
DESCRIBED = [one for one in ops.operators() if one.inputs and one.name in SCHEMAS]


@pytest.mark.parametrize("operator", DESCRIBED, ids=lambda one: one.name)
def test_inputs_are_those_of_the_schema(operator):
    stated = [name[len(name.rstrip("?*")) :] for name in operator.inputs.split()]
    formal = [SUFFIXES[one.option.name] for one in SCHEMAS[operator.name].inputs]
    assert stated[: len(formal)] == formal  # An older onnxruntime has fewer.


@pytest.mark.parametrize(
    "operator", [one for one in DESCRIBED if not onnx.defs.has(one.name)], ids=lambda one: one.name
)
def test_attributes_are_those_of_the_schema(operator):
    for name, formal in SCHEMAS[operator.name].attributes.items():
        assert isinstance(operator.attributes[name], type) == formal.required
        if (default := onnx.AttributeProto.FromString(formal._default_value)).type:
            value = onnx.helper.get_attribute_value(default)
            expected = value.decode() if isinstance(value, bytes) else pytest.approx(value)
            assert operator.defaults[name] == expected


def test_a_description_may_name_only_its_own_inputs():
    with pytest.raises(RuleError, match="no input named 'scale'"):
        ops.define_operator("acme.Thing", "x w", quantized=["w scale _"])
