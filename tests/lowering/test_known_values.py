"""Forms that other compilers have lowered wrongly, each with the value onnxruntime gives it."""

import numpy as np
import pytest
from numpy import float32, int8, uint8

from tests.support.lowering import TARGETS, Fed, declare_outputs, lower, one_node, run

TO_FLOAT, ONE, ZERO = "com.microsoft.MatMulIntegerToFloat", float32(1), uint8(0)

KNOWN = {
    # MIGraphX
    "the bias is added": (
        TO_FLOAT, [uint8([[1, 2]]), uint8([[3], [4]]), ONE, ONE, ZERO, ZERO, float32([10])], [[21]],
    ),
    "a zero point of 128 is subtracted": (
        TO_FLOAT, [uint8([[130, 126]]), int8([[3], [1]]), ONE, ONE, uint8(128)], [[4]],
    ),
    "a missing uint8 zero point is 0": (
        "MatMulInteger", [uint8([[1, 2]]), uint8([[3], [4]])], [[11]],
    ),
    "the subtraction does not wrap": (
        "MatMulInteger", [uint8([[255]]), int8([[1]]), ZERO], [[255]],
    ),
    "a vector of weight scales runs along the columns": (
        "QLinearMatMul",
        [uint8([[1, 1]]), ONE, ZERO, uint8([[1, 2], [3, 4]]), float32([1, 10]), ZERO, ONE, ZERO],
        [[4, 60]],
    ),
    "int8 zero points are subtracted too": (
        "MatMulInteger", [int8([[5]]), int8([[3]]), int8(2), int8(1)], [[6]],
    ),
    "a vector of left scales multiplies the output's columns": (
        TO_FLOAT, [uint8([[1, 2], [3, 4]]), uint8([[1, 1], [0, 1]]), float32([1, 10]), ONE],
        [[1, 30], [3, 70]],
    ),
    "broadcast batches keep their zero points": (
        "MatMulInteger", [uint8([[[5]], [[7]]]), uint8([[3]]), uint8(2), uint8(1)], [[[6]], [[10]]],
    ),
    # nGraph
    "a scale of one element is per tensor": (
        "DequantizeLinear", [uint8([[1, 2, 3]]), float32([2]), uint8([1])], [[0, 2, 4]],
    ),
    "the default axis means nothing to a scalar scale": (
        "DequantizeLinear", [uint8([1, 2, 3]), float32(2)], [2, 4, 6],
    ),
    "a missing zero point fits a scale per axis": (
        "DequantizeLinear", [uint8([[1, 2, 3]]), float32([1, 10, 100])], [[1, 20, 300]],
    ),
    # The traps of the arithmetic itself
    "ties round to even before the zero point is added": (
        "QuantizeLinear", [float32([0.5, 1.5, 2.5]), ONE, uint8(1)], [1, 3, 3],
    ),
    "infinities saturate": (
        "QuantizeLinear", [float32([-np.inf, 3e9, np.inf]), ONE, int8(0)], [-128, 127, 127],
    ),
}  # fmt: skip


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", KNOWN)
def test_known_value(name, target):
    operator, (first, *rest), expected = KNOWN[name]
    model, feeds = one_node(operator, [Fed(first), *rest], 13)
    original = run(model, feeds)
    declare_outputs(model, original)
    lowered, _ = lower(model, target)
    assert original[0].tolist() == expected
    assert run(lowered, feeds)[0].tolist() == expected


@pytest.mark.parametrize("target", ["qdq", "arithmetic"])
def test_parameters_per_row_follow_the_specification(target):
    """onnxruntime has no kernel for these, and onnx.reference spreads them along the wrong axis."""
    rows = [Fed(uint8([[3, 4], [5, 6]])), float32([1, 10]), uint8([1, 2])]
    model, feeds = one_node("QLinearMatMul", [*rows, uint8([[1], [2]]), ONE, ZERO, ONE, ZERO])
    declare_outputs(model, [uint8([[0]])])
    assert run(lower(model, target)[0], feeds)[0].tolist() == [[8], [110]]
