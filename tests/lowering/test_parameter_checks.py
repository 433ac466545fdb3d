"""A scale or zero point that does not fit is an invalid model, and the error says how."""

import re

import numpy as np
import pytest

import qpasses
from qpasses.base.errors import InvalidModelError
from tests.support.lowering import Fed, one_node

X, CODES = Fed(np.zeros((2, 3), np.float32)), Fed(np.zeros((2, 3), np.uint8))
IMAGE, KERNEL = Fed(np.zeros((1, 3, 4, 4), np.uint8)), np.zeros((2, 3, 1, 1), np.uint8)
WEIGHT, S, Z = np.zeros((3, 4), np.uint8), np.float32(1), np.uint8(0)
N_BITS = {"K": 3, "N": 2, "bits": 4, "block_size": 16}


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


FAULTS = [
    ("DequantizeLinear", [CODES, ones(2)], {}, "scale has shape [2], expected [3]"),
    ("DequantizeLinear", [CODES, ones(1, 1)], {}, "scale has rank 2, expected 0 or 1"),
    ("DequantizeLinear", [CODES, ones(3), Z], {}, "zero point has shape [], expected [3]"),
    (
        "DequantizeLinear",
        [CODES, S, ones(3, dtype="B")],
        {},
        "zero point has shape [3], expected []",
    ),
    ("DequantizeLinear", [CODES, S, np.int8(0)], {}, "zero point has type int8, expected uint8"),
    ("DequantizeLinear", [CODES, np.int32(1)], {}, "scale has type int32, expected float"),
    ("DequantizeLinear", [CODES, ones(3)], {"axis": 2}, "axis is 2, expected one of the 2"),
    ("DequantizeLinear", [X, S], {}, "codes have type float, expected an integer"),
    ("QuantizeLinear", [X, ones(2, 1)], {"block_size": 2}, "scale has shape [2,1], expected [2,2]"),
    ("QuantizeLinear", [X, ones(1)], {"block_size": 3}, "scale has shape [1], expected [2,1]"),
    ("QuantizeLinear", [X, ones(2, 1)], {"block_size": -3}, "block_size is -3"),
    ("QuantizeLinear", [X, S, Z], {"output_dtype": 3}, "zero point has type uint8, expected int8"),
    ("MatMulInteger", [CODES, WEIGHT, np.int8(0)], {}, "zero point has type int8, expected uint8"),
    (
        "MatMulInteger",
        [CODES, WEIGHT, Z, ones(3, dtype="B")],
        {},
        "input 1 has shape [3], expected [4]",
    ),
    (
        "QLinearConv",
        [IMAGE, S, Z, KERNEL, ones(3), Z, S, Z],
        {},
        "input 3 has shape [3], expected [2]",
    ),
    (
        "QLinearConv",
        [IMAGE, ones(3), Z, KERNEL, S, Z, S, Z],
        {},
        "input 0 has shape [3], expected []",
    ),
    ("com.microsoft.MatMulIntegerToFloat", [CODES, WEIGHT, S, ones(3)], {}, "[3], expected [4]"),
    (
        "com.microsoft.QGemm",
        [CODES, S, Z, WEIGHT.T, ones(3), Z],
        {"transB": 1},
        "[3], expected [4]",
    ),
    ("com.microsoft.QLinearAdd", [CODES, S, Z, CODES, ones(3), Z, S, Z], {}, "[3], expected []"),
    (
        "com.microsoft.MatMulNBits",
        [X, ones(2, 1, 7, dtype="B"), ones(2)],
        N_BITS,
        "14 elements, expected 16",
    ),
    (
        "com.microsoft.MatMulNBits",
        [X, ones(2, 1, 8, dtype="B"), ones(3)],
        N_BITS,
        "3 elements, expected 2",
    ),
    ("com.microsoft.MatMulNBits", [X, WEIGHT, S], N_BITS | {"block_size": 0}, "expected 1 or more"),
]


@pytest.mark.parametrize(("operator", "inputs", "attributes", "message"), FAULTS)
def test_fault_is_named(operator, inputs, attributes, message):
    model, _ = one_node(operator, inputs, **attributes)
    model.graph.node[0].name = "culprit"
    with pytest.raises(InvalidModelError, match=f"'culprit'.*{re.escape(message)}"):
        qpasses.optimize(model, target="arithmetic", verify=False)
