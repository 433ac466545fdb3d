"""The driver, editor and manager, on rules made for the purpose."""

import onnx
import pytest
from onnx_ir import Node, Value

import qpasses
from qpasses.base.options import Options
from qpasses.model.normalize import to_ir
from qpasses.model.stored import read
from qpasses.rewrite import EXACT, Const, Target, any_of, graph_pass, lowering, require, rule
from qpasses.rewrite.manager import rewrite
from qpasses.runtime.client import Runtime
from qpasses.testing import parse_model


def run(text, *steps, objections=(), opset=21):
    return qpasses.optimize(
        parse_model(text, opset), target="trial", rules=[Target("trial", "", [steps], objections)]
    )


def operators(result):
    return [node.op_type for node in result.to_proto().graph.node]


@rule(lambda op, x: op.Neg(op.Neg(x)), numerics=EXACT)
def cancel_negations(b, x):
    return x


@rule(lambda op, x: op.Neg(x), numerics=EXACT)
def negate_by_product(b, x):
    return b.Mul(x, -1)


@rule(lambda op, x, factor: op.Mul(x, factor), numerics=EXACT)
def product_as_negation(b, x: Value, factor: Const):
    require(factor.is_all(-1), "the factor is not -1")
    return b.Neg(x)


NEGATION = "g (float[4] x) => (float[4] y) { y = Neg(x) }"


def test_rules_that_undo_each_other_are_named():
    with pytest.raises(qpasses.RuleError, match="negate_by_product, product_as_negation"):
        run(NEGATION, negate_by_product, product_as_negation)


def test_a_pass_that_undoes_a_rule_is_named():
    @graph_pass(numerics=EXACT)
    def expand_negations(editor):
        for node in editor.nodes():
            if node.op_type == "Neg":
                editor.rewrite(node, lambda b: b.Mul(b.root.inputs[0], -1))

    with pytest.raises(qpasses.RuleError, match="expand_negations, product_as_negation"):
        run(NEGATION, expand_negations, product_as_negation)


def test_commutative_operands_match_in_either_order_and_rewrites_chain():
    text = """g (float[4] x) => (float[4] y) <float k = {-1}> {
      a = Mul(k, x)  b = Mul(a, k)  y = Relu(b) }"""
    result = run(text, cancel_negations, product_as_negation)
    assert result.report["rules"] == {"product_as_negation": 2, "cancel_negations": 1}
    assert operators(result) == ["Relu"]
    assert not result.to_proto().graph.initializer


def test_a_shared_intermediate_survives():
    text = "g (float[4] x) => (float[4] y, float[4] a) { a = Neg(x)  b = Neg(a)  y = Relu(b) }"
    assert operators(run(text, cancel_negations)) == ["Neg", "Relu"]


def test_an_output_that_becomes_an_input_keeps_both_names():
    graph = run("g (float[4] x) => (float[4] y) { a = Neg(x)  y = Neg(a) }", cancel_negations)
    (node,) = graph.to_proto().graph.node
    assert (node.op_type, node.input, node.output) == ("Identity", ["x"], ["y"])


def test_a_refusal_leaves_nothing_behind():
    @rule(any_of("Neg"), numerics=EXACT)
    def builds_then_declines(b, x):
        b.Add(x, 1)
        require(False, "it changed its mind")

    result = run(NEGATION, builds_then_declines)
    assert operators(result) == ["Neg"]
    assert not result.to_proto().graph.initializer


def test_an_inner_node_can_be_bound():
    @rule(lambda op, x: op.Abs(op.Transpose(x, _outputs=["moved"])), numerics=EXACT)
    def abs_before_transpose(b, x: Value, moved: Node):
        return b.like(moved, b.Abs(x))

    text = "g (float[2,3,4] x) => (float[3,2,4] y) { t = Transpose<perm=[1,0,2]>(x)  y = Abs(t) }"
    assert operators(run(text, abs_before_transpose)) == ["Abs", "Transpose"]


@pytest.mark.parametrize(
    "text",
    [
        """g (float[4] x) => (float[4] y) <int64 trips = {2}, bool go = {1}> {
          y = Loop(trips, go, x) <body = b (int64 i, bool c, float[4] s) => (bool d, float[4] t) {
            d = Identity(c)  a = Neg(s)  e = Neg(a)  t = Sin(e) }> }""",
        """g (float[3,4] x) => (float[3,4] y) {
          y = Scan(x) <num_scan_inputs = 1, body = b (float[4] s) => (float[4] t) {
            a = Neg(s)  e = Neg(a)  t = Sin(e) }> }""",
    ],
    ids=["Loop", "Scan"],
)
def test_bodies_are_rewritten(text):
    result = run(text, cancel_negations)
    assert result.report["validation"]["status"] == "exact"
    assert "Neg" not in onnx.printer.to_text(result.to_proto())


def test_a_lowering_fires_only_on_illegal_nodes():
    @lowering(any_of("Neg"), numerics=EXACT)
    def lower_negation(b, x):
        return b.Mul(x, -1)

    assert operators(run(NEGATION, lower_negation)) == ["Neg"]
    objections = [lambda node: "is slow" if node.op_type == "Neg" else None]
    result = run(NEGATION, lower_negation, product_as_negation, objections=objections)
    assert result.report["rules"] == {"lower_negation": 1}


@pytest.mark.parametrize(("opset", "inputs"), [(11, 1), (13, 2)])
def test_a_keyword_is_an_attribute_or_an_input_as_the_opset_has_it(opset, inputs):
    @rule(any_of("Flatten"), numerics=EXACT)
    def flatten_by_unsqueeze(b, x):
        return b.Unsqueeze(x, axes=[0])

    text = "g (float[4] x) => (float[1,4] y) { y = Flatten<axis = 0>(x) }"
    (node,) = run(text, flatten_by_unsqueeze, opset=opset).to_proto().graph.node
    assert (node.op_type, len(node.input)) == ("Unsqueeze", inputs)


def test_a_rule_declines_where_the_opset_lacks_its_operator():
    @rule(any_of("Neg"), numerics=EXACT)
    def needs_gelu(b, x):
        return b.Gelu(x)

    assert operators(run(NEGATION, needs_gelu, opset=17)) == ["Neg"]


def test_history_says_which_rules_made_which_node():
    text = """g (float[4] x) => (float[4] y, float[4] z) <float k = {-1}> {
      a = Mul(x, k)  b = Neg(a)  y = Relu(b)  z = Sin(x) }"""
    target = Target("trial", "", [[cancel_negations, product_as_negation]])
    history, _ = rewrite(to_ir(read(parse_model(text))), target, Options(), Runtime())
    assert history.phases[0].touched == {"y": ("product_as_negation", "cancel_negations")}


def test_clean_up_undoes_a_lowering_at_most_once_while_the_node_stays_illegal():
    text = """g (uint8[batch,1,4] x, uint8 zx) => (int32[batch,2,4] y)
      <int8[2,1,1] w = {3, -2}, int8 zw = {0}> { y = ConvInteger(x, w, zx, zw) }"""
    assert "ConvInteger" not in operators(qpasses.optimize(parse_model(text), target="migraphx"))


def test_a_closed_body_holds_its_own_constants():
    @rule(any_of("Neg"), numerics=EXACT)
    def negate_in_branches(b, x):
        closed = b.subgraph(lambda: [b.Mul(x, -1)], closed=True)
        other = b.subgraph(lambda: [b.Div(x, -1)])
        return b.If(b.Less(b.Size(x), 9), then_branch=closed, else_branch=other)

    graph = run(NEGATION, negate_in_branches).to_proto().graph
    held = {stated.name: len(stated.g.initializer) for stated in graph.node[-1].attribute}
    assert held == {"then_branch": 1, "else_branch": 0}
