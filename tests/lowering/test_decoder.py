"""Rotary embedding and grouped attention, over prompts and single steps."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qpasses.rewrite import ROUNDING
from tests.support.lowering import Fed, assert_lowers, generators, one_node, one_of, reals, seeded

HEADS, SHARED, SIZE = 4, 2, 32


@seeded
@given(st.data(), generators, st.sampled_from([0, 16]), st.integers(0, 1))
def test_rotary_embedding(data, rng, turned, interleaved):
    x = Fed(reals(rng, *one_of(data, (2, 3, HEADS * SIZE), (2, HEADS, 3, SIZE))), (0,))
    positions = Fed(one_of(data, rng.integers(0, 9, (2, 3)), np.int64([4])))
    tables = (reals(rng, 9, (turned or SIZE) // 2) for _ in range(2))
    case = one_node(
        "com.microsoft.RotaryEmbedding", [x, positions, *tables], 14, interleaved=interleaved,
        rotary_embedding_dim=turned, num_heads=HEADS if turned else None,
    )  # fmt: skip
    assert_lowers(case, "standard", ROUNDING)


# The new tokens, the entries in the cache, and the length of each sequence afterwards.
STEPS = [(1, 4, [5, 3]), (3, 0, [3, 3]), (3, 2, [5]), (1, 8, [5, 2]), (4, 8, [4, 2])]


@seeded
@given(st.data(), generators, st.sampled_from(STEPS), st.sampled_from([0, 8, 16]))
def test_group_query_attention(data, rng, step, pairs):
    count, stored, lengths = step
    batch, heads = len(lengths), one_of(data, [HEADS, SHARED, SHARED], [HEADS + 2 * SHARED, 0, 0])
    # What a window gives at padded positions differs between onnxruntime's own kernels.
    window = -1 if min(lengths) < count else one_of(data, -1, 2)
    inputs = [
        *(Fed(reals(rng, batch, count, n * SIZE), (0, 1)) if n else None for n in heads),
        *(Fed(reals(rng, batch, SHARED, stored, SIZE), (0, 2)) for _ in range(2)),
        *(Fed(np.int32(lengths) - 1), Fed(np.int32(max(lengths)))),
        *(reals(rng, 9, pairs) for _ in range(2) if pairs),
    ]
    case = one_node(
        "com.microsoft.GroupQueryAttention", inputs, 14, outputs=3, num_heads=HEADS,
        kv_num_heads=SHARED, do_rotary=int(pairs > 0), rotary_interleaved=one_of(data, 0, 1),
        local_window_size=window, softcap=one_of(data, 0.0, 1.5),
        scale=one_of(data, None, 0.1),
    )  # fmt: skip
    assert_lowers(case, "standard", ROUNDING)
