"""Wrong rewrites that equal outputs, or a bound on a whole tensor, would let through."""

import numpy as np
import onnx
import pytest
from onnx_ir import DataType, Value

import qpasses
from qpasses.rewrite import EXACT, LOSSY, ONE_STEP, ROUNDING, Builder, Const, any_of, require, rule
from qpasses.testing import parse_model

RNG = np.random.default_rng(0)


def model(text, **constants):
    made = parse_model(f"g {text}")
    arrays = (onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    made.graph.initializer.extend(arrays)
    return made


def weight(*shape):
    return np.float32(RNG.normal(size=shape) / np.sqrt(shape[0]))


@rule(any_of("Sigmoid"), numerics=EXACT)
def sigmoid_as_tanh(b: Builder, x: Value) -> Value:
    """Wrong everywhere."""
    return b.Tanh(x)


@rule(any_of("Sigmoid"), numerics=EXACT)
def drop_sigmoid(b: Builder, x: Value) -> Value:
    """Keeps the order of the values, and nothing else."""
    return x


@rule(any_of("Clip"), numerics=EXACT)
def clip_as_relu(b: Builder, x: Value) -> Value:
    """Wrong above the upper bound."""
    return b.Relu(x)


@rule(any_of("Greater"), numerics=ROUNDING)
def include_equal(b: Builder, x: Value) -> Value:
    """Wrong on a tie."""
    return b.GreaterOrEqual(*b.root.inputs)


@rule(lambda op, x, w: op.MatMul(op.Relu(x, _outputs=["active"]), w), numerics=ROUNDING)
def lose_a_row(b: Builder, active: Value, w: Const) -> Value:
    """Wrong whenever the first channel is on."""
    require(w.array[0].any(), "done")
    return b.Gemm(active, w.array * (np.arange(len(w.array)) > 0)[:, None])


@rule(lambda op, table, ids: op.Gather(table, ids), numerics=EXACT)
def lose_a_word(b: Builder, table: Const, ids: Value) -> Value:
    """Wrong for one word in thousands."""
    require(table.array[1234].any(), "done")
    return b.Gather(table.array * (np.arange(len(table.array)) != 1234)[:, None], ids)


@rule(lambda op, x, scale, zero: op.QuantizeLinear(x, scale, zero), numerics=ONE_STEP)
def round_up(b: Builder, x: Value, scale: Const) -> Value:
    """One step at most, but far from any boundary."""
    steps = b.Ceil(b.Sub(b.Div(x, scale), 0.3))
    return b.Cast(b.Clip(b.Add(steps, 128.0), 0.0, 255.0), to=DataType.UINT8)


@rule(lambda op, x, axes: op.Squeeze(x, axes), numerics=EXACT)
def squeeze_all(b: Builder, x: Value, axes: Const) -> Value:
    """Wrong where a batch or a length is 1."""
    return b.Squeeze(x)


@rule(any_of("CumSum"), numerics=EXACT)
def count_every_position(b: Builder, x: Value) -> Value:
    """Right for the real tokens of a batch that is padded on the right."""
    require(x.is_graph_input(), "done")
    total = b.ReduceSum(x, axes=[1])
    return b.Min(b.CumSum(b.Add(b.Mul(x, 0), 1), np.int64(1)), total)


@rule(lambda op, x, k: op.Trilu(x, k), numerics=EXACT)
def drop_window(b: Builder, x: Value) -> Value:
    """Wrong past the window."""
    return x


@rule(lambda op, x, c: op.Div(x, c), numerics=EXACT)
def multiply_by_reciprocal(b: Builder, x: Value, c: Const) -> Value:
    """Rounds, which an exact rule may not."""
    return b.Mul(x, np.float32(1 / c.array))


@rule(any_of("Tanh"), numerics=ROUNDING)
def tanh_by_sigmoid(b: Builder, x: Value) -> Value:
    """Right."""
    return b.Sub(b.Mul(b.Sigmoid(b.Add(x, x)), 2.0), 1.0)


@rule(any_of("Softmax"), numerics=ROUNDING)
def softmax_by_exp(b: Builder, x: Value) -> Value:
    """Overflows on large scores."""
    powers = b.Exp(x)
    return b.Div(powers, b.ReduceSum(powers, axes=[-1]))


CLASSIFIER = """(float[1,400] x) => (int64[1] y) {
  h = MatMul(x, w) a = Sigmoid(h) y = ArgMax<axis=1, keepdims=0>(a) }"""
WRONG = {
    "behind an ArgMax": (sigmoid_as_tanh, model(CLASSIFIER, w=weight(400, 300))),
    "dropped behind an ArgMax": (drop_sigmoid, model(CLASSIFIER, w=weight(400, 300))),
    "a clamp that no sample reaches": (
        clip_as_relu,
        model("(float[n,400] x) => (float[n,300] y) { h = MatMul(x, w) y = Clip(h, low, high) }",
              w=weight(400, 300), low=np.float32(0), high=np.float32(60)),
    ),
    "an overflow": (
        softmax_by_exp,
        model("(float[n,400] x) => (float[n,300] y) { h = MatMul(x, w) y = Softmax(h) }",
              w=weight(400, 300)),
    ),
    "a tie": (
        include_equal,
        model("(float[n,64] x) => (bool[n,64] y) { y = Greater(x, k) }", k=np.float32(1.5)),
    ),
    "a channel that is never on": (
        lose_a_row,
        model("(float[n,400] x) => (float[n,8] y) "
              "{ h = Gemm(x, w, c) a = Relu(h) y = MatMul(a, v) }",
              w=weight(400, 300), v=weight(300, 8), c=np.float32(-50) * (np.arange(300) == 0)),
    ),
    "the same after an integer layer": (
        lose_a_row,
        model("(float[n,400] x) => (float[n,8] y) { q, s, z = DynamicQuantizeLinear(x) "
              "i = MatMulInteger(q, w, z) j = Add(i, c) f = Cast<to=1>(j) h = Mul(f, s) "
              "a = Relu(h) y = MatMul(a, v) }",
              w=np.ones((400, 300), np.int8), v=weight(300, 8),
              c=np.int32(-50_000 * (np.arange(300) == 0))),
    ),
    "one row of a table": (
        lose_a_word,
        model("(int64[n,s] ids) => (float[n,s,32] y) { y = Gather(t, ids) }", t=weight(5000, 32)),
    ),
    "codes rounded up": (
        round_up,
        model("(float[n,256] x) => (uint8[n,256] y) { y = QuantizeLinear(x, s, z) }",
              s=np.float32(0.05), z=np.uint8(128)),
    ),
    "a length of one": (
        squeeze_all,
        model("(float[2,s,1] x) => (float[2,s] y) { y = Squeeze(x, a) }", a=[2]),
    ),
    "padding on the left": (
        count_every_position,
        model("(int64[n,s] mask) => (int64[n,s] y) { y = CumSum(mask, a) }", a=np.int64(1)),
    ),
    "a long window": (
        drop_window,
        model("(float[n,s,4] x) => (float[n,s,s] y) { t = Transpose<perm=[0,2,1]>(x) "
              "p = MatMul(x, t) w = Trilu(p, k) y = Neg(w) }", k=np.int64(-300)),
    ),
}  # fmt: skip


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_rule_is_caught_and_named(fault):
    wrong, original = WRONG[fault]
    with pytest.raises(qpasses.MismatchError, match=f"--disable {wrong.name}"):
        qpasses.optimize(original, rules=[wrong], only=[wrong.name])


def test_an_exact_rule_is_not_excused_by_a_neighbour_that_rounds():
    text = "(float[n,64] x) => (float[n,64] y) { t = Tanh(x) y = Div(t, c) }"
    original, rules = model(text, c=np.float32(3)), [tanh_by_sigmoid, multiply_by_reciprocal]
    qpasses.optimize(original, rules=rules, only=["tanh_by_sigmoid"])
    with pytest.raises(qpasses.MismatchError, match="--disable multiply_by_reciprocal;"):
        qpasses.optimize(original, rules=rules, only=[one.name for one in rules])


LINEAR = "(float[n,64] x) => (float[n,64] y) { m = Gemm(x, w, c) y = Identity(m) }"
W, COLUMN = weight(64, 64), np.arange(64)


@pytest.mark.parametrize("large", [-8e3, 5e3, 1e6])
def test_small_values_are_judged_apart_from_large_ones(large):
    bias = np.float32(large) * (COLUMN % 4 > 0)
    shifted = bias + np.float32(0.002) * (COLUMN == 0)
    with pytest.raises(qpasses.MismatchError):
        qpasses.verify(model(LINEAR, w=W, c=bias), model(LINEAR, w=W, c=shifted))


def test_errors_within_each_bound_may_not_add_up():
    def chain(gain):
        steps = " ".join(f"v{k + 1} = Mul(v{k}, g)" for k in range(200))
        return model(f"(float[n,16] v0) => (float[n,16] v200) {{ {steps} }}", g=np.float32(gain))

    with pytest.raises(qpasses.MismatchError, match="rounding explains"):
        qpasses.verify(chain(1), chain(1 + 4e-5))


def test_a_given_sample_that_shows_nothing_is_added_to():
    zeros = np.zeros(64, np.float32)
    pair = model(LINEAR, w=W, c=zeros), model(LINEAR, w=-W, c=zeros)
    with pytest.raises(qpasses.MismatchError):
        qpasses.verify(*pair, inputs=[{"x": zeros[None]}])


def test_a_table_of_another_type_is_read_in_full():
    table = np.float16(weight(5000, 32))
    text = "(int64[n,s] ids) => (float[n,s,32] y) { rows = Gather(t, ids) y = Cast<to=1>(rows) }"
    original = model(text, t=np.float32(table))
    qpasses.verify(original, model(text, t=table))
    table[777] = 0
    with pytest.raises(qpasses.MismatchError):
        qpasses.verify(original, model(text, t=table))


def test_a_length_that_only_the_candidate_mentions_is_passed():
    text = "(float[n,s,8] x) => (float[n,t,8] y) { r = Relu(x) y = %s }"
    cut = model(text % "Slice(r, start, end, axis)", start=[0], end=[512], axis=[1])
    with pytest.raises(qpasses.MismatchError, match="515"):
        qpasses.verify(model(text % "Identity(r)"), cut)


def test_a_cache_may_be_empty():
    text = "(float[b,p,8] kept, float[b,s,8] x) => (float[b,t,8] y) { %s y = Concat<axis=1>(p, x) }"
    reshaped = "n = Shape<end=2>(kept) c = Concat<axis=0>(n, rest) p = Reshape(kept, c)"
    with pytest.raises(qpasses.MismatchError, match="cannot be computed"):
        qpasses.verify(model(text % "p = Identity(kept)"), model(text % reshaped, rest=[-1]))


def test_an_output_that_ignores_the_input_is_pointed_out():
    constant = model(LINEAR, w=0 * W, c=np.float32(COLUMN))
    notes = qpasses.optimize(constant, target="onnxruntime").report["validation"]["notes"]
    assert any("'y' does not depend on the input" in note for note in notes)


def test_a_quantized_candidate_is_sent_to_compare():
    text = "(float[n,64] x) => (float[n,64] y) { %s }"
    pair = "q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)"
    with pytest.raises(qpasses.MismatchError, match="qpasses compare"):
        qpasses.verify(model(text % "y = Relu(x)"), model(text % pair, s=np.float32(0.1)))


def test_a_lossy_rule_is_held_to_a_statement_without_operands():
    @rule(any_of("Neg"), numerics=LOSSY)
    def halve(b: Builder, x: Const) -> Value:
        """States the right numbers, and builds others."""
        b.state(lambda: -x.array)
        return b.Mul(x.value, -0.5)

    negated = model("(float[4] x) => (float[4] y) { n = Neg(w)  y = Add(x, n) }", w=weight(4))
    with pytest.raises(qpasses.MismatchError):
        qpasses.optimize(negated, rules=[halve], only=["halve"])
