"""Choices, repeats and named sub-patterns."""

import pytest
from onnx_ir import Node, Value
from onnxscript.rewriter.pattern import OrValue

from qpasses.model.normalize import to_ir
from qpasses.model.stored import read
from qpasses.rewrite import Const, SubPattern, either, optional, skipping, where
from qpasses.testing import parse_model
from qpasses_rules.common.numbers import Scaled


def output_of(body):
    text = f"g (float[4] x, float[4] z) => (float[4] y) <float k = {{4}}> {{ {body} }}"
    return to_ir(read(parse_model(text))).graph.outputs[0]


def operators(match):
    return match and [node.op_type for node in match.nodes]


class Wave(SubPattern):
    x: Value
    negation: Node | None

    @staticmethod
    def pattern(op, x):
        return op.Sin(optional(op.Neg(skipping(op.Abs, x), _outputs=["negation"])))


@pytest.mark.parametrize(
    ("body", "matched"),
    [
        ("y = Sin(x)", ["Sin"]),
        ("a = Neg(x)  y = Sin(a)", ["Sin", "Neg"]),
        ("a = Abs(x)  b = Abs(a)  y = Sin(b)", ["Sin", "Abs", "Abs"]),
        ("a = Abs(x)  b = Neg(a)  y = Sin(b)", ["Sin", "Neg", "Abs"]),
    ],
)
def test_optional_and_repeated_steps_are_taken_where_they_stand(body, matched):
    wave = Wave.of(output_of(body))
    assert (operators(wave), wave.x.name) == (matched, "x")
    assert (wave.negation is not None) == ("Neg" in matched)


def test_sub_patterns_nest_and_each_has_its_own_variables():
    class Difference(SubPattern):
        left: Wave
        right: Wave

        @staticmethod
        def pattern(op, left, right):
            return left - right

    found = Difference.of(output_of("a = Sin(x)  n = Neg(z)  b = Sin(n)  y = Sub(a, b)"))
    assert (found.left.x.name, found.right.x.name) == ("x", "z")
    assert operators(found) == ["Sub", "Sin", "Sin", "Neg"]
    assert Difference.of(output_of("a = Sin(x)  y = Sub(a, z)")) is None


@pytest.mark.parametrize("choice", [either, lambda *choices: OrValue(choices)])
def test_a_choice_is_revisited_when_a_later_part_disagrees(choice):
    class Ratio(SubPattern):
        x: Value

        @staticmethod
        def pattern(op, x):
            return choice(op.Neg(x), x) / op.Cos(x)

    assert Ratio.of(output_of("n = Neg(x)  c = Cos(n)  y = Div(n, c)")).x.name == "n"
    assert Ratio.of(output_of("n = Neg(x)  c = Cos(x)  y = Div(n, c)")).x.name == "x"
    assert Ratio.of(output_of("n = Neg(x)  c = Cos(z)  y = Div(n, c)")) is None


def test_the_search_goes_on_until_a_match_holds():
    class FromZ(SubPattern):
        x: Value

        @staticmethod
        def pattern(op, x, other):
            return x + other

        def holds(self):
            return self.x.name == "z"

    assert FromZ.of(output_of("y = Add(x, z)")).x.name == "z"
    assert FromZ.of(output_of("y = Add(x, k)")) is None


def test_forty_optional_steps_do_not_multiply():
    class Long(SubPattern):
        x: Const

        @staticmethod
        def pattern(op, x):
            for _ in range(20):
                x = optional(op.Neg(optional(op.Abs(x))))
            return where(lambda value: value.name == "y", x)

    assert operators(Long.of(output_of("a = Abs(k)  y = Neg(a)"))) == ["Neg", "Abs"]
    assert Long.of(output_of("a = Abs(x)  y = Neg(a)")) is None


def test_an_attribute_that_is_left_out_matches_its_default():
    class Last(SubPattern):
        @staticmethod
        def pattern(op, x):
            return op.Softmax(x, axis=-1)

    assert Last.of(output_of("y = Softmax(x)"))
    assert not Last.of(output_of("y = Softmax<axis = 0>(x)"))


def test_scaled_gathers_the_factors():
    scaled = Scaled.of(output_of("a = Mul(k, x)  b = Div(a, k)  c = Div(b, k)  y = Relu(c)"))
    assert (scaled.x.name, scaled.factor) == ("y", 1)
    scaled = Scaled.of(scaled.x.producer().inputs[0])
    assert (scaled.x.name, scaled.factor) == ("x", 0.25)
