"""A small language model with a key-value cache, written as PyTorch exports one."""

import numpy as np

from qpasses.testing import parse_model

VOCABULARY, WIDTH, KEY_HEADS, HEAD_SIZE = 4096, 64, 2, 16

HEADS = {
    "float": "logits = MatMul(final, head)",
    "tied": """
      columns = Transpose(table)
      weight = DequantizeLinear(columns, scale, zero)
      logits = MatMul(final, weight)""",
    "dynamic": """
      codes, step, offset = DynamicQuantizeLinear(final)
      columns = Transpose(table)
      sums = MatMulInteger(codes, columns, offset, zero)
      real = Cast<to = 1>(sums)
      both_scales = Mul(step, scale)
      logits = Mul(real, both_scales)""",
    "capped": """
      product = MatMul(final, head)
      small = Mul(product, scale)
      logits = Tanh(small)""",
    "running sum": """
      product = MatMul(final, head)
      logits = CumSum(product, one)""",
    "merged": """
      size = Size(past_key_values_key)
      is_cached = Greater(size, none)
      logits = If(is_cached) <
        then_branch = token () => (float[n,s,4096] a) { a = MatMul(final, head) },
        else_branch = prompt () => (float[n,s,4096] b) { c = Neg(final) b = MatMul(c, head) }
      >""",
}

_MODEL = """
g (int64[n,s] input_ids, int64[n,t] attention_mask, int64[n,s] position_ids,
   float[n,SHARED,p,SIZE] past_key_values_key, float[n,SHARED,p,SIZE] past_key_values_value)
  => (float[n,s,4096] logits, float[n,SHARED,t,SIZE] present_key,
      float[n,SHARED,t,SIZE] present_value) <
  uint8[4096,64] table = {...}, float scale = {0.004}, uint8 zero = {131},
  float[64,4096] head = {...}, float[64,64] w_q = {...}, float[64,32] w_k = {...},
  float[64,32] w_v = {...}, float[HALF] rates = {RATES},
  int64[4] in_heads = {0, 0, -1, SIZE}, int64[3] in_rows = {0, 0, 64}, int64 none = {0},
  int64 one = {1}, int64 two = {2}, int64 window = {WINDOW}, int64[1] axis1 = {1},
  int64[1] axis2 = {2}, int64[2] axes12 = {1, 2}, int64[2] axes13 = {1, 3},
  int64[2] pairs = {SHARED, 2},
  int64[1] count = {COUNT}, int64[1] width = {SIZE}, float root = {0.5}, float nothing = {0},
  float hidden = {-inf}
> {
  rows = Gather(table, input_ids)
  x = DequantizeLinear(rows, scale, zero)
  places = Cast<to = 1>(position_ids)
  column = Unsqueeze(places, axes13)
  half = Mul(column, rates)
  angles = Concat<axis = -1>(half, half)
  cos = Cos(angles)
  sin = Sin(angles)
  LAYER
  cache_shape = Shape(past_key_values_key)
  new_shape = Shape(present_key)
  before = Gather(cache_shape, two)
  total = Gather(new_shape, two)
  reading = Range(before, total, one)
  read = Range(none, total, one)
  reader = Unsqueeze(reading, axis1)
  distance = Sub(reader, read)
  is_past = GreaterOrEqual(distance, none)
  is_near = Less(distance, window)
  is_seen = And(is_past, is_near)
  is_token = Cast<to = 9>(attention_mask)
  is_key = Unsqueeze(is_token, axes12)
  mask = And(is_seen, is_key)
  bias = Where(mask, nothing, hidden)
  turned = Transpose<perm = [0, 1, 3, 2]>(all_key)
  queries = Mul(q_rotated, root)
  keys = Mul(turned, root)
  scores = MatMul(queries, keys)
  masked = Add(scores, bias)
  weights = Softmax(masked)
  is_empty = IsNaN(weights)
  guarded = Where(is_empty, nothing, weights)
  context = MatMul(guarded, all_value)
  by_token = Transpose<perm = [0, 2, 1, 3]>(context)
  mixed = Reshape(by_token, in_rows)
  final = Add(x, mixed)
  HEAD
}
"""
_PROJECT = """
  @ = MatMul(x, w_@)
  @_split = Reshape(@, in_heads)
  @_heads = Transpose<perm = [0, 2, 1, 3]>(@_split)"""
_ROTATE = """
  @_first, @_second = Split<axis = 3, num_outputs = 2>(@_heads)
  @_negated = Neg(@_second)
  @_turned = Concat<axis = -1>(@_negated, @_first)
  @_along = Mul(@_heads, cos)
  @_across = Mul(@_turned, sin)
  @_rotated = Add(@_along, @_across)"""
_CACHE = """
  present_@ = Concat<axis = -2>(past_key_values_@, NEW)
  @_batch = Shape<end = 1>(present_@)
  @_length = Shape<start = 2, end = 3>(present_@)
  @_counts = Concat<axis = 0>(@_batch, pairs, @_length, width)
  @_shape = Concat<axis = 0>(@_batch, count, @_length, width)
  @_spread = Unsqueeze(present_@, axis2)
  @_wide = Expand(@_spread, @_counts)
  all_@ = Reshape(@_wide, @_shape)"""


def decoder(head="tied", window=10_000, key_heads=KEY_HEADS):
    parts = [_PROJECT.replace("@", name) for name in "qkv"]
    parts += [_ROTATE.replace("@", name) for name in "qk"]
    for name, new in ("key", "k_rotated"), ("value", "v_heads"):
        parts.append(_CACHE.replace("@", name).replace("NEW", new))
    text = _MODEL.replace("LAYER", "".join(parts)).replace("HEAD", HEADS[head])
    size = KEY_HEADS * HEAD_SIZE // key_heads
    rates = ", ".join(["1", "0.3", "0.1", "0.03", "0.01", "0.003", "0.001", "0.0003"][: size // 2])
    sizes = {"SHARED": key_heads, "COUNT": 2 * key_heads, "SIZE": size, "HALF": size // 2}
    for word, number in (sizes | {"WINDOW": window, "RATES": rates}).items():
        text = text.replace(word, str(number))
    return parse_model(text, opset=18)


def step(batch, new, cached, padding=0, key_heads=KEY_HEADS):
    """Inputs with arbitrary positions, whose first sequence is padded on the left."""
    rng = np.random.default_rng(0)
    mask = np.ones((batch, cached + new), np.int64)
    mask[0, :padding] = 0
    cache = (batch, key_heads, cached, KEY_HEADS * HEAD_SIZE // key_heads)
    return {
        "input_ids": rng.integers(0, VOCABULARY, (batch, new)),
        "attention_mask": mask,
        "position_ids": rng.integers(0, 5000, (batch, new)),
        "past_key_values_key": rng.standard_normal(cache, np.float32),
        "past_key_values_value": rng.standard_normal(cache, np.float32),
    }
