"""The legality tables against the real OpenVINO, tract and OpenCV."""

from functools import cache

import numpy as np
import onnx_ir as ir
import pytest

import qpasses
from qpasses.rewrite.library import Library
from qpasses.runtime.client import RunFailure, Runtime
from qpasses.runtime.program import Program
from tests.runtimes.forms import FORMS
from tools.node_tests import node_tests

NAMES = ["openvino", "tract", "opencv"]
WITHOUT_AN_EXACT_FORM = {
    ("tract", "float8e4m3fn pair"),
    ("tract", "Loop to an output"),
    ("tract", "Loop to an inner value"),
    ("opencv", "sum of no rows"),
}


@cache
def runtime(name):
    """One child for all the forms; it ends when this process does."""
    return Runtime(name)


def result(name, model, form):
    return runtime(name).run(Program.of(model), [form.sample()])[0]["y"]


@cache
def expected(form):
    return result("onnxruntime", form.model(), form)


def computes(name, model, form):
    """Whether the values are right, but for a few codes that round the other way."""
    try:
        actual = result(name, model, form)
    except RunFailure:
        return False
    wanted = expected(form)
    if actual.shape != wanted.shape:
        return False
    errors = np.abs(actual - wanted) / np.abs(wanted).max()
    return np.mean(errors > 1e-3) <= 0.02 and errors.max() < 0.05


def blockers(model, target):
    try:
        return qpasses.inspect(model, target)["blockers"]
    except qpasses.IllegalNodesError as error:
        return error.report["blockers"]


def float_weights(model):
    tensors = (value.const_value for value in ir.from_proto(model).graph.initializers.values())
    return sum(one.dtype == ir.DataType.FLOAT and one.size > 256 for one in tensors)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
@pytest.mark.parametrize("name", NAMES)
def test_target_objects_to_just_what_its_runtime_gets_wrong_and_mends_it(name, form):
    model = form.model()
    found = blockers(model, name)
    assert computes(name, model, form) == (not found), found
    if not found:
        return
    if (name, form.name) in WITHOUT_AN_EXACT_FORM:
        assert not all(blocker["lowerable"] for blocker in found)
        return
    lowered = qpasses.optimize(model, target=name, verify=False).to_proto()
    assert computes(name, lowered, form)
    assert float_weights(lowered) <= float_weights(model)


@pytest.mark.parametrize("name", NAMES)
def test_operators_said_to_be_lacking_fail_onnxs_own_tests(name):
    lacks, tried = Library.installed().target(name).objections[0], set()
    for test in node_tests():
        graph = test.model.graph
        operator = graph.node[0].op_type
        if len(graph.node) == 1 and lacks(ir.Node("", operator, [])) and operator not in tried:
            tried.add(operator)
            sample = dict(zip((one.name for one in graph.input), test.data_sets[0][0], strict=True))
            with pytest.raises(RunFailure):
                runtime(name).run(Program.of(test.model), [sample])
    assert len(tried) > 15
