"""A code on a tie, where a dynamic zero point is near a tie too."""

import numpy as np
import pytest

import qpasses
from qpasses.testing import parse_model
from qpasses.validation.pieces.nudging import TRIALS, nudged

SIZE = 64
HEAD = f"g (float[{SIZE}] x) => (uint8[{SIZE}] y)"


def verify_with_one_element_moved(amount):
    # Where every trial moves the range and the element alike, the two flips hide each other.
    moves = np.array([nudged(np.ones(SIZE), 0.5, trial) for trial in range(TRIALS)])
    low, high, tie, *_ = np.flatnonzero((moves == moves[:, :1]).all(0))
    x, shift = np.zeros(SIZE, np.float32), np.ones(SIZE, np.float32)
    x[[low, high, tie]], shift[tie] = (-100.51, 154.49, 2.5), 1 + amount / 2.5
    original = parse_model(f"{HEAD} {{ y, s, z = DynamicQuantizeLinear(x) }}")
    candidate = parse_model(
        f"{HEAD} <float[{SIZE}] shift = {{{', '.join(f'{one:.7f}' for one in shift)}}}> "
        "{ moved = Mul(x, shift) y, s, z = DynamicQuantizeLinear(moved) }"
    )
    return qpasses.verify(original, candidate, inputs=[{"x": x}]).report["validation"]


def test_the_code_may_round_the_other_way():
    assert verify_with_one_element_moved(1e-6)["status"] == "close"


def test_it_may_not_move_further():
    with pytest.raises(qpasses.MismatchError):
        verify_with_one_element_moved(1.1)
