"""ONNX's own tests of its quantized operators, run by its reference runtime after lowering."""

from importlib import import_module

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node
from onnx.reference import ReferenceEvaluator

from tests.support.lowering import lower

OPERATORS = {
    "ConvInteger", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv",
    "QLinearMatMul", "QuantizeLinear",
}  # fmt: skip

# Importing a module registers its cases. `collect_testcases` would build those of every operator.
for name in sorted(OPERATORS):
    import_module(f"{node.__name__}.{name.lower()}")
CASES = [case for case in node._NodeTestCases if case.model.graph.node[0].op_type in OPERATORS]


def _array(given):
    is_proto = isinstance(given, onnx.TensorProto)
    return onnx.numpy_helper.to_array(given) if is_proto else np.asarray(given)


@pytest.mark.parametrize("target", ["qdq", "arithmetic"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case, target):
    # The reference runtime has no DequantizeLinear before opset 19.
    opset = max(19, case.model.opset_import[0].version) if target == "qdq" else None
    lowered, _ = lower(case.model, target, opset=opset)
    if target == "arithmetic":
        assert OPERATORS.isdisjoint(one.op_type for one in lowered.graph.node)
    for inputs, outputs in case.data_sets:
        names = [value.name for value in lowered.graph.input]
        feeds = dict(zip(names, map(_array, inputs), strict=True))
        results = ReferenceEvaluator(lowered).run(None, feeds)
        for got, wanted in zip(results, map(_array, outputs), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            np.testing.assert_allclose(
                got.astype(float), wanted.astype(float), case.rtol, case.atol
            )
