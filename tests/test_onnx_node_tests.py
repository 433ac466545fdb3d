"""An even share of `tools.node_tests`."""

import pytest

from qpasses.runtime.client import Runtime
from tools.node_tests import node_tests, outcomes

EVERY = 16


@pytest.mark.parametrize(("target", "first"), [("generic", 0), ("onnxruntime", 3)])
def test_expected_values_survive(target, first):
    with Runtime() as runtime:
        found = [
            (outcome, test.name, detail)
            for test in node_tests()[first::EVERY]
            for outcome, detail in outcomes(test, target, runtime)
        ]
    assert len(found) > 2500 // EVERY
    assert [entry for entry in found if entry[0] != "passed"] == []
