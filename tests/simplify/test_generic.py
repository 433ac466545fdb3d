"""The rules of `generic` together, and what onnxruntime then makes of the result."""

import numpy as np
import onnx
import onnxruntime
import pytest

import qpasses
from qpasses.testing import parse_model
from tests.support.deployment import operators
from tests.support.running import outputs_of


def simplified(text, **options):
    model = parse_model(text)
    result = qpasses.optimize(model, **options).to_proto()
    assert not qpasses.optimize(result, verify=False, **options).report["rules"]
    return model, result


def test_the_shape_arithmetic_of_attention_goes_and_empty_tensors_still_run():
    model, result = simplified("""
        g (float[batch,tokens,6] x) => (float[batch,2,tokens,3] y)
          <int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] at = {0},
           int64[1] heads = {2}> {
          shape = Shape(x)
          b = Gather(shape, zero)  t = Gather(shape, one)  w = Gather(shape, two)
          each = Div(w, two)
          b1 = Unsqueeze(b, at)  t1 = Unsqueeze(t, at)  each1 = Unsqueeze(each, at)
          target = Concat<axis=0>(b1, t1, heads, each1)
          split = Reshape(x, target)
          y = Transpose<perm=[0,2,1,3]>(split)
        }""")
    assert operators(result) == {"Reshape": 1, "Transpose": 1}
    for shape in (0, 4, 6), (2, 0, 6), (1, 1, 6):
        x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        np.testing.assert_equal(outputs_of(result, x=x), outputs_of(model, x=x))


def test_a_chunked_sequence_becomes_one_split():
    _, result = simplified("""
        g (float[n,4] x) => (float[n,2] y) <int64 two = {2}, int64 a = {0}, int64 b = {1}> {
          parts = SplitToSequence<axis=1>(x, two)
          first = SequenceAt(parts, a)  second = SequenceAt(parts, b)
          y = Mul(first, second)
        }""")
    assert operators(result) == {"Split": 1, "Mul": 1}


def test_a_condition_on_a_static_size_picks_its_branch():
    _, result = simplified("""
        g (float[n,1] x) => (float[n] y) <int64[1] one = {1}> {
          width = Shape<start=1>(x)
          is_one = Equal(width, one)
          y = If(is_one) <then_branch = t () => (float[n] a) { a = Squeeze(x, one) },
                          else_branch = e () => (float[n] b) { b = ReduceSum<keepdims=0>(x, one) }>
        }""")
    assert operators(result) == {"Squeeze": 1}


def test_a_function_with_a_loop_is_inlined_and_removed():
    _, result = simplified("""
        g (float[2] x) => (float[2] y) { y = local.Repeat(x) }
        <domain: "local", opset_import: ["": 21]>
        Repeat (a) => (c) {
          trips = Constant<value_int = 3>()
          c = Loop(trips, , a) <body = b (int64 i, bool go, float[2] v) => (bool on, float[2] w) {
            on = Identity(go)  w = Add(v, a)
          }>
        }""")
    assert operators(result) == {"Loop": 1}
    assert not result.functions


def test_a_kept_node_stays_in_shape_arithmetic():
    text = """g (float[n,4] x) => (float[n,4] y) {
      r = Relu(x)  [mine] s = Shape(r)  y = Reshape(x, s)
    }"""
    assert "mine" in [node.name for node in simplified(text, keep=["mine"])[1].graph.node]


@pytest.mark.parametrize(("dtype", "reshapes"), [("int8", 1), ("uint8", 0)])
def test_a_no_op_stays_where_an_int8_pair_would_gain_a_reader(dtype, reshapes):
    _, result = simplified(f"""
        g (float[2,4] x) => (float[2,4] y)
          <float s = {{0.05}}, {dtype} z = {{3}}, int64[2] same = {{2, 4}}> {{
          q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
          r = Reshape(d, same)
          gate = Sigmoid(r)  y = Mul(r, gate)
        }}""")
    assert operators(result)["Reshape"] == reshapes


@pytest.mark.parametrize(("residual", "pads"), [("d", 1), ("x", 0)])
def test_a_no_op_stays_between_int8_pairs_if_one_is_shared(residual, pads):
    _, result = simplified(f"""
        g (float[4] x) => (float[4] y)
          <float s = {{0.05}}, float s2 = {{0.05}}, int8 z = {{3}}, int64[2] none = {{0, 0}}> {{
          q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
          p = Pad(d, none)
          q2 = QuantizeLinear(p, s2, z)  d2 = DequantizeLinear(q2, s2, z)
          y = Add(d2, {residual})
        }}""")
    assert operators(result)["Pad"] == pads


@pytest.mark.parametrize(("dtype", "shapes"), [("int8", 1), ("uint8", 0)])
def test_a_shape_stays_on_the_pair_after_an_int8_table(dtype, shapes):
    _, result = simplified(f"""
        g (int64[batch,tokens] ids) => (float[batch,tokens,2,2] y)
          <float s = {{0.05}}, {dtype} z = {{3}}, {dtype}[16,4] codes = {{...}},
           int64[2] heads = {{2, 2}}> {{
          table = DequantizeLinear(codes, s, z)  rows = Gather(table, ids)
          q = QuantizeLinear(rows, s, z)  d = DequantizeLinear(q, s, z)
          leading = Shape<end=2>(d)  target = Concat<axis=0>(leading, heads)
          y = Reshape(d, target)
        }}""")
    assert operators(result)["Shape"] == shapes


def test_a_fusion_does_not_undo_a_lowering():
    model = parse_model("g (float[4] x) => (float[4] y) { y = Gelu(x) }")
    with pytest.raises(qpasses.IllegalNodesError):
        qpasses.optimize(model, target="integer")


def test_many_small_folds_together_stay_within_the_allowance():
    fills = [f"ConstantOfShape<value = float[1] {{{n + 2}}}>(shape)" for n in range(40)]
    body = " ".join(f"c{n} = {fill}  x{n + 1} = Mul(x{n}, c{n})" for n, fill in enumerate(fills))
    model, result = simplified(
        f"g (float[1] x0) => (float[3000] x40) <int64[1] shape = {{3000}}> {{ {body} }}"
    )
    assert 0 < operators(result)["ConstantOfShape"] < 40
    assert result.ByteSize() <= model.ByteSize() + 64 * 1024


def test_calls_of_a_function_that_draws_are_not_merged_in_any_domain():
    model = parse_model("""
        g (float[8] x) => (float[8] y) {
          a = com.microsoft.Noisy(x)  b = com.microsoft.Noisy(x)  y = Sub(a, b)
        }
        <domain: "com.microsoft", opset_import: ["": 21]>
        Noisy (x) => (y) { noise = RandomNormalLike(x)  y = Add(x, noise) }""")
    assert operators(qpasses.optimize(model, verify=False).to_proto()) == operators(model)


@pytest.mark.parametrize(
    "misfit",
    ["Gather<axis=1>(r, zero)", "Transpose<perm=[1,0]>(r)", "Concat<axis=1>(r, r)"],
)
def test_a_branch_that_cannot_run_on_these_shapes_is_left_alone(misfit):
    model = parse_model(f"""g (float[3] x, bool c) => (float[] y) <int64 zero = {{0}}> {{
          y = If(c) <then_branch = t () => (float[] a) {{ a = Neg(x) }},
                     else_branch = e () => (float[] b) {{ r = Abs(x)  b = {misfit} }}>
        }}""")
    assert set(qpasses.optimize(model, verify=False).report["rules"]) <= {"remove_dead_code"}


@pytest.mark.parametrize(
    "body", ["t = Transpose(w)  y = Add(x, t)", "t = Gemm(x, w)  y = Mul(t, k)"]
)
def test_a_large_sparse_weight_is_not_filled_in(body):
    model = parse_model(
        f"g (float[200,200] x) => (float[200,200] y) <float k = {{2}}> {{ {body} }}"
    )
    values = onnx.numpy_helper.from_array(np.float32([1, 2]), "w")
    indices = onnx.numpy_helper.from_array(np.int64([0, 5]))
    model.graph.sparse_initializer.append(
        onnx.helper.make_sparse_tensor(values, indices, [200, 200])
    )
    result = qpasses.optimize(model).to_proto()
    assert result.graph.sparse_initializer and result.ByteSize() < 1000


def test_two_dimensions_of_one_name_need_not_agree():
    model = parse_model("""
    g (float[1,sequence,4] x, int64[1,sequence] mask) => (float[1,sequence,4] y) {
      length = Shape<start = 1>(mask)
      kept = Shape<start = 1, end = 2>(x)
      start = Sub(length, kept)
      zero = Constant<value_ints = [0]>()
      positions = Concat<axis = 0>(start, zero, zero, zero)
      offset = Cast<to = 1>(positions)
      y = Add(x, offset)
    }""")
    step = {"x": np.zeros((1, 1, 4), np.float32), "mask": np.ones((1, 6), np.int64)}
    result = qpasses.optimize(model).to_proto().SerializeToString()
    assert onnxruntime.InferenceSession(result).run(None, step)[0].tolist() == [[[5, 0, 0, 0]]]
