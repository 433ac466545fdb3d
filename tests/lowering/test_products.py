"""Integer matrix products and convolutions, with every type pair and parameter layout."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qpasses.rewrite import EXACT, ONE_STEP, ROUNDING
from tests.support.lowering import (
    TARGETS,
    Fed,
    assert_lowers,
    codes,
    generators,
    maybe_fed,
    one_node,
    reals,
    scales,
    seeded,
)  # fmt: skip

pytestmark = pytest.mark.parametrize("target", TARGETS)

WITH_KERNELS = [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]
opsets = st.sampled_from([11, 13, 21])


class Operands:
    """Draws the inputs of a product. Mixed pairs keep int8 within 64, where no CPU saturates."""

    def __init__(self, data, rng, pairs=WITH_KERNELS):
        self.draw, self.rng = data.draw, rng
        self.left, self.right = self.one_of(*pairs)

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def codes(self, dtype, shape=()):
        return codes(self.rng, dtype, shape, limit=64 if self.left != self.right else None)

    def zero_point(self, dtype, shape=(), optional=False):
        drawn = self.codes(dtype, shape)
        return maybe_fed(self.draw, self.one_of(drawn, drawn * 0, *[None] * optional))

    def scale(self, shape=(), **keywords):
        return maybe_fed(self.draw, scales(self.rng, shape, **keywords))

    def matrices(self):
        """The two operands, the shape of the right one's parameters, and the output's columns."""
        left = self.one_of((3, 8), (2, 3, 8), (2, 1, 3, 8), (8,))
        right, per = self.one_of(
            ((8, 4), (4,)), ((8, 4), ()), ((8, 4), (1,)), ((8, 4), (1, 4)), ((2, 8, 4), (2, 1, 4)),
            ((2, 8, 4), ()), ((8,), ()),
        )  # fmt: skip
        a = Fed(self.codes(self.left, left), self.one_of((), range(len(left) - 1)))
        return a, maybe_fed(self.draw, self.codes(self.right, right)), per, right[1:][-1:]

    def images(self):
        spatial, group = self.one_of(2, 1, 3), self.one_of(1, 2, 4)
        window = self.one_of(
            {"pads": [1] * spatial + [2] * spatial}, {"strides": [2] * spatial},
            {"auto_pad": "SAME_UPPER"}, {"dilations": [2] * spatial},
        )  # fmt: skip
        x = Fed(self.codes(self.left, (2, 4, *[5] * spatial)), self.one_of((), (0, 2)))
        weight = self.codes(self.right, (4, 4 // group, *[2] * spatial))
        return x, maybe_fed(self.draw, weight), {"group": group, **window}


def _class(target, in_qdq):
    return in_qdq if target == "qdq" else EXACT


@seeded
@given(st.data(), generators, opsets)
def test_matmul_integer(target, data, rng, opset):
    the = Operands(data, rng, [*WITH_KERNELS, (np.int8, np.uint8)])
    a, w, per, _ = the.matrices()
    zero_points = the.zero_point(the.left, (), True), the.zero_point(the.right, per, True)
    assert_lowers(one_node("MatMulInteger", [a, w, *zero_points], opset), target, EXACT)


@seeded
@given(st.data(), generators, opsets)
def test_conv_integer(target, data, rng, opset):
    the = Operands(data, rng, [*WITH_KERNELS, (np.int8, np.uint8)])
    x, w, window = the.images()
    zero_points = [
        the.zero_point(dtype, the.one_of((), (1,)), True) for dtype in (the.left, the.right)
    ]
    assert_lowers(one_node("ConvInteger", [x, w, *zero_points], opset, **window), target, EXACT)


@seeded
@given(st.data(), generators, opsets)
def test_matmul_integer_to_float(target, data, rng, opset):
    the = Operands(data, rng)
    a, w, per, columns = the.matrices()
    real = the.one_of(np.float32, np.float16)
    both = [the.scale(the.one_of((), (1,)), dtype=real), the.scale(per, dtype=real)]
    zero_per = the.one_of(per, ())
    zero_points = the.zero_point(the.left, (), True), the.zero_point(the.right, zero_per, True)
    bias = the.one_of(None, reals(rng, *columns, dtype=real)) if columns else None
    inputs = [a, w, *both[:: the.one_of(1, -1)], *zero_points, bias]
    case = one_node("com.microsoft.MatMulIntegerToFloat", inputs, opset)
    assert_lowers(case, target, _class(target, ROUNDING))


@seeded
@given(st.data(), generators, opsets)
def test_dynamic_quantize_matmul(target, data, rng, opset):
    the = Operands(data, rng, WITH_KERNELS[:2])
    a, w, per, columns = the.matrices()
    bias = the.one_of(None, reals(rng, *columns)) if columns else None
    inputs = [
        Fed(reals(rng, *a.array.shape)),
        w,
        the.scale(per),
        the.zero_point(the.right, per, True),
        bias,
    ]
    case = one_node("com.microsoft.DynamicQuantizeMatMul", inputs, opset)
    assert_lowers(case, target, _class(target, ROUNDING))


@seeded
@given(st.data(), generators, opsets)
def test_qlinear_matmul(target, data, rng, opset):
    the = Operands(data, rng)
    a, w, per, _ = the.matrices()
    inputs = [
        *(a, the.scale(), the.zero_point(the.left)),
        *(w, the.scale(per), the.zero_point(the.right, per)),
        *(the.scale(the.one_of((), (1,)), around=0.2), the.zero_point(the.left)),
    ]
    assert_lowers(one_node("QLinearMatMul", inputs, opset), target, _class(target, ONE_STEP))


@seeded
@given(st.data(), generators, opsets)
def test_qlinear_conv(target, data, rng, opset):
    the = Operands(data, rng)
    x, w, window = the.images()
    per = the.one_of((4,), ())
    inputs = [
        *(x, the.scale(), the.zero_point(the.left)),
        *(w, the.scale(per), the.zero_point(the.right, the.one_of(per, ()))),
        *(the.scale(around=0.2), the.zero_point(the.left)),
        maybe_fed(data.draw, the.one_of(None, rng.integers(-9000, 9000, 4, np.int32))),
    ]
    assert_lowers(one_node("QLinearConv", inputs, opset, **window), target, ONE_STEP)


@seeded
@given(st.data(), generators, opsets)
def test_qgemm(target, data, rng, opset):
    the = Operands(data, rng)
    trans_a, trans_b, per = the.one_of(0, 1), the.one_of(0, 1), the.one_of((4,), ())
    a, w = the.codes(the.left, (3, 8)), the.codes(the.right, (8, 4))
    bias = rng.integers(-9000, 9000, the.one_of((4,), (), (1, 4), (3, 1), (3, 4)), np.int32)
    inputs = [
        *(Fed(a.T.copy() if trans_a else a), the.scale(), the.zero_point(the.left)),
        *(w.T.copy() if trans_b else w, the.scale(per), the.zero_point(the.right, per)),
        the.one_of(bias, None),
        *the.one_of((the.scale(around=0.2), the.zero_point(the.left)), ()),
    ]
    flags = {"transA": trans_a, "transB": trans_b, "alpha": the.one_of(1.0, 0.3)}
    case = one_node("com.microsoft.QGemm", inputs, opset, **flags)
    assert_lowers(case, target, _class(target, ONE_STEP))


@seeded
@given(st.data(), generators, st.sampled_from([2, 4, 8]), st.sampled_from([32, 40, 96]))
def test_matmul_n_bits(target, data, rng, bits, depth):
    the = Operands(data, rng)
    size, real = the.one_of(16, 32), the.one_of(np.float32, np.float16)
    blocks = -(-depth // size)
    packed = codes(rng, np.uint8, (3, blocks, size * bits // 8))
    scale = scales(rng, the.one_of((3, blocks), 3 * blocks), dtype=real)
    zero_points = [None, codes(rng, np.uint8, (3, -(-blocks * bits // 8)))]
    zero_points += [rng.uniform(0, 3, (3, blocks)).astype(real)] * (bits < 8)
    x, bias = Fed(reals(rng, 2, 2, depth, dtype=real)), the.one_of(None, reals(rng, 3, dtype=real))
    inputs = [x, packed, scale, the.one_of(*zero_points), None, bias]
    case = one_node(
        "com.microsoft.MatMulNBits", inputs, 13, K=depth, N=3, bits=bits, block_size=size
    )
    lowered = assert_lowers(case, target, ROUNDING)
    assert max(len(tensor.raw_data) for tensor in lowered.graph.initializer) <= max(
        packed.size, 4 * depth
    )
