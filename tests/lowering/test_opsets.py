"""Raising the opset keeps every value, and everything else about the model."""

import numpy as np
import onnx
import pytest

import qpasses
from qpasses.base.errors import IllegalNodesError, UsageError
from qpasses.rewrite.opsets.changes import CHANGES
from qpasses.rewrite.opsets.upgrade import NEWEST, OLDEST
from qpasses.testing import parse_model
from tests.support.lowering import Fed, assert_within, declare_outputs, lower, one_node, reals, run

RNG = np.random.default_rng(0)
X = Fed(reals(RNG, 2, 4, 6, 6), dynamic=(0,))
HALVES = Fed((reals(RNG, 4096) * 4).astype(np.float16))
PER_CHANNEL = [np.abs(reals(RNG, 4)) for _ in range(4)]
REDUCTIONS = [name for name in CHANGES[18] if name.startswith("Reduce")]
SOFTMAXES = ["Softmax", "LogSoftmax", "Hardmax"]
POOL = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}

OLD_FORMS = [
    (7, "BatchNormalization", [X, *PER_CHANNEL], {"spatial": 1}),
    (7, "Upsample", [X], {"scales": [1.0, 1.0, 1.5, 2.0]}),
    (9, "Upsample", [X, Fed(np.float32([1, 1, 1.5, 2]))], {"mode": "linear"}),
    (9, "Slice", [X], {"starts": [1, -3], "ends": [3, 99], "axes": [1, 3]}),
    (9, "Slice", [X], {"starts": [1], "ends": [2]}),
    (9, "TopK", [X], {"k": 2, "axis": 1, "outputs": 2}),
    (9, "Dropout", [X], {"ratio": 0.3}),
    (9, "Scatter", [X, np.int64([[[[3]]]]), np.float32([[[[7]]]])], {"axis": 1}),
    (10, "Resize", [X, np.float32([1, 1, 1.7, 2.5])], {}),
    (10, "Resize", [X, np.float32([1, 1, 0.7, 0.6])], {}),
    (10, "Resize", [X, Fed(np.float32([1, 1, 0.7, 1.6]))], {}),
    (10, "Resize", [X, np.float32([1, 1, 0.7, 1.6])], {"mode": "linear"}),
    (10, "Clip", [X], {"min": 0.0}),
    (10, "Clip", [Fed(np.float32([-np.inf, 0, np.inf]))], {"max": 0.5}),
    (10, "Pad", [X], {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "value": 1.5}),
    (10, "Pad", [X], {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "mode": "reflect"}),
    (10, "DequantizeLinear", [Fed(np.uint8([[1, 2]])), np.float32([1, 10])], {}),
    (11, "Resize", [X, np.float32([]), np.float32([]), np.int64([2, 4, 9, 4])], {}),
    (11, "Resize", [X, np.float32([]), np.float32([1, 1, 2, 2])], {"mode": "cubic"}),
    (11, "AveragePool", [X], POOL),
    (11, "AveragePool", [X], POOL | {"ceil_mode": 1, "count_include_pad": 1}),
    (11, "LpPool", [X], POOL),
    (11, "MaxPool", [X], POOL | {"ceil_mode": 1}),
    *((12, name, [X], axis) for name in SOFTMAXES for axis in ({}, {"axis": 3})),
    (12, "Squeeze", [Fed(reals(RNG, 1, 3, 1))], {"axes": [-1]}),
    (12, "Squeeze", [Fed(reals(RNG, 1, 3, 1))], {}),
    (12, "Unsqueeze", [X], {"axes": [0, 2]}),
    (12, "Split", [X], {"axis": 1, "split": [1, 3], "outputs": 2}),
    (12, "Split", [X], {"axis": 2, "outputs": 3}),
    (12, "ReduceSum", [X], {"axes": [1], "keepdims": 0}),
    (12, "ReduceSum", [X], {}),
    (13, "RoiAlign", [X, np.float32([[0, 1, 4, 5]]), np.int64([1])], {"output_height": 2}),
    *((17, name, [Fed(np.abs(X.array))], {"axes": [1, -1]}) for name in REDUCTIONS),
    (17, "DFT", [Fed(reals(RNG, 1, 4, 8, 1))], {}),
    (19, "GridSample", [X, reals(RNG, 2, 3, 3, 2)], {"mode": "bicubic"}),
    (19, "GridSample", [X, reals(RNG, 2, 3, 3, 2)], {}),
    (18, "GroupNormalization", [X, reals(RNG, 2), reals(RNG, 2)], {"num_groups": 2}),
    (22, "QuantizeLinear", [HALVES, np.float16(0.0371), np.int8(3)], {}),
]  # fmt: skip


@pytest.mark.parametrize(("start", "op_type", "inputs", "attributes"), OLD_FORMS)
def test_values_are_kept(start, op_type, inputs, attributes):
    model, feeds = one_node(op_type, inputs, start, **attributes)
    expected = run(model, feeds)
    declare_outputs(model, expected)
    last = 21 if op_type == "RoiAlign" else NEWEST  # onnxruntime has no later RoiAlign.
    for opset in (one for one in (11, 13, 18, 21, NEWEST) if start < one <= last):
        raised, history = lower(model, "generic", opset=opset, only=["remove_dead_code"])
        assert raised.opset_import[0].version == opset
        for wanted, got in zip(expected, run(raised, feeds), strict=True):
            assert_within(max(history.numerics.values()), got, wanted)


def test_every_attribute_that_went_or_changed_its_default_has_an_adapter():
    def defaults(schema):
        return {(name, str(one.default_value)) for name, one in schema.attributes.items()}

    for new in onnx.defs.get_all_schemas_with_history():
        opset = new.since_version
        if not new.domain and OLDEST < opset <= NEWEST and onnx.defs.has(new.name, opset - 1):
            old = onnx.defs.get_schema(new.name, opset - 1)
            if new.deprecated or defaults(old) - defaults(new):
                assert new.name in CHANGES[opset], f"{new.name} at opset {opset}"


NESTED = """
g (bool c, float[2,3,4] x) => (float[2,3,4] y, float[2,3,4] z) {
  y = If(c) <
    then_branch = t () => (float[2,3,4] a) { a = Softmax<axis = 1>(x) },
    else_branch = e () => (float[2,3,4] b) { b = local.Outer<axis = 0>(x) }>
  once = local.Twice(x)
  z = local.Twice(once)
}
<domain: "local", opset_import: ["": 11, "local": 1]>
Outer <axis> (x) => (y) { y = local.Inner<axis: int = @axis>(x) }
<domain: "local", opset_import: ["": 11]>
Inner <axis> (x) => (y) { y = Softmax<axis: int = @axis>(x) }
<domain: "local", opset_import: ["": 11]>
Twice (x) => (y) { sum = Add(x, x)  y = Relu(sum) }
"""


def test_subgraphs_functions_and_metadata_move_with_the_model():
    model = parse_model(NESTED, 11)
    model.doc_string = "about"
    onnx.helper.set_model_props(model, {"author": "someone"})
    raised, history = lower(model, "generic", opset=21)
    assert [function.name for function in raised.functions] == ["Twice"]
    assert (raised.doc_string, raised.metadata_props) == ("about", model.metadata_props)
    assert raised.ir_version == 10
    assert history.notes["opset"] == [{"from": 11, "to": 21, "reason": "--opset asks for it"}]
    for choice in (True, False):
        feeds = {"c": np.array(choice), "x": reals(RNG, 2, 3, 4)}
        np.testing.assert_array_equal(run(raised, feeds), run(model, feeds))


def test_a_portable_target_inlines_calls_and_keeps_one_import():
    lowered, _ = lower(parse_model(NESTED, 11), "standard")
    assert not lowered.functions
    assert [(one.domain, one.version) for one in lowered.opset_import] == [("", 11)]


PER_COLUMN = """g (uint8[3,8] a) => (float[3,2] y)
  <uint8[8,2] w = {...}, float s = {0.1}, float[2] scale = {...}> {
  [product] y = com.microsoft.MatMulIntegerToFloat(a, w, s, scale)
}"""


def test_it_rises_only_as_far_as_the_preferred_lowering_needs():
    model = parse_model(PER_COLUMN, 11)
    assert "opset" not in lower(model, "standard")[1].notes
    lowered, history = lower(model, "qdq")
    ((note),) = history.notes["opset"]
    assert (note["from"], note["to"]) == (11, 13)
    assert "'product'" in note["reason"] and "DequantizeLinear" in note["reason"]
    assert [node.op_type for node in lowered.graph.node][-1] == "MatMul"


def test_a_given_opset_is_not_passed():
    lowered, history = lower(parse_model(PER_COLUMN, 11), "qdq", opset=12)
    assert lowered.opset_import[0].version == 12
    assert "matmul_integer_to_float_in_integers" in history.applied


def test_a_model_without_standard_operators_gains_their_import():
    model = parse_model(PER_COLUMN)
    del model.opset_import[0]
    lowered, _ = lower(model, "standard")
    assert [(one.domain, one.version) for one in lowered.opset_import] == [("", 13)]


@pytest.mark.parametrize(("opset", "message"), [(10, "can only rise"), (28, "up to opset 27")])
def test_an_opset_out_of_reach_is_a_usage_error(opset, message):
    with pytest.raises(UsageError, match=message):
        qpasses.optimize(parse_model(PER_COLUMN, 11), opset=opset, verify=False)


def test_exact_refuses_an_opset_whose_kernel_rounds_differently():
    model, _ = one_node("AveragePool", [X], 18, **POOL)
    with pytest.raises(UsageError, match="--exact"):
        qpasses.optimize(model, opset=19, exact=True, verify=False)


def test_a_node_with_no_later_form_is_named():
    model = parse_model(
        """g (float[1,1,2,2] x, uint8[1,2] q) => (float[1,1,4,4] y, float[1,2] z)
          <float[0] roi = {}, float[4] twice = {1, 1, 2, 2}, float[2] s = {1, 2}> {
          [old] y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, roi, twice)
          z = com.microsoft.DequantizeLinear<axis = 1>(q, s)
        }""",
        11,
    )
    with pytest.raises(UsageError, match=r"'old'.*cannot move to opset 13"):
        qpasses.optimize(model, opset=17, verify=False)
    with pytest.raises(IllegalNodesError, match=r"needs opset 13, but node 'old'"):
        qpasses.optimize(model, target="standard", verify=False)


def test_the_rise_can_be_disabled_like_any_rule():
    with pytest.raises(IllegalNodesError, match="needs opset 13, but raise_opset is disabled"):
        qpasses.optimize(parse_model(PER_COLUMN, 11), target="qdq", disable="raise_opset")
