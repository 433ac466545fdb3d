"""False alarms that random models and ONNX's node tests have raised."""

import qpasses
from qpasses.testing import parse_model


def status(text, opset=21):
    return qpasses.optimize(parse_model(text, opset)).report["validation"]["status"]


def test_branches_that_give_their_random_numbers_one_name():
    text = """g (float[8] x, bool c) => (float[8] y) {
      y = If(c) <
        then_branch = t () => (float[8] a) { a = RandomNormalLike(x) },
        else_branch = e () => (float[8] a) { a = RandomUniformLike(x) }>
    }"""
    assert status(text) == "exact"


def test_a_batched_scan_of_opset_8():
    text = """g (float[1,2] first, float[1,3,2] x) => (float[1,2] y) {
      y = Scan("", first, x) <
        num_scan_inputs = 1, body = b (float[2] sum, float[2] row) => (float[2] next) {
        same = Identity(row)
        next = Add(sum, same)
      }>
    }"""
    assert status(text, opset=8) == "exact"


def test_an_empty_boolean_input():
    assert status("g (bool[3,0,5] x) => (bool[3,0,5] y) { y = Not(x) }") == "exact"
