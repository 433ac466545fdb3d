"""Float patterns that optimizers rewrite, each with its near misses. All take a float32 tensor."""

from typing import Any

import numpy as np

from qpasses.rewrite import Array
from tools.fuzzing.draft import Draft, Tensor, Unfit
from tools.fuzzing.quantized import bias, weight


def operand_for(d: Draft, x: Tensor) -> Array:
    """A constant that broadcasts against x: a neutral number, a nearly neutral one, or any."""
    own = [size if isinstance(size, int) and d.chance(0.4) else 1 for size in x.shape]
    channels = [size for size in x.shape[1:2] if isinstance(size, int)] + [1] * (x.rank - 2)
    shape = d.one_of([], [], [1], own, own[-1:], [1, *own], channels)
    if d.chance(0.4):
        return np.full(shape, d.one_of(0, -0.0, 1, 1, -1, 2, 0.5, 1.00001, 1e-9), np.float32)
    return np.asarray(d.numbers.uniform(0.3, 2, shape) * d.one_of(1, 1, -1), np.float32)


def with_constants(d: Draft, x: Tensor) -> Tensor:
    for _ in range(d.one_of(1, 1, 2, 3)):
        operator = d.one_of("Add", "Add", "Sub", "Mul", "Mul", "Div", "Max", "Min")
        (x,) = d.op(operator, 1, *[x, operand_for(d, x)][:: d.one_of(1, 1, -1)])
    return x


def combined(d: Draft, x: Tensor) -> Tensor:
    other = d.pick(lambda one: one.dtype == x.dtype and one.shape == x.shape and one is not x)
    return d.op(d.one_of("Add", "Add", "Sub", "Mul"), 1, x, d.one_of(other, other, other, x))[0]


def unary(d: Draft, x: Tensor) -> Tensor:
    names = (
        "Abs",
        "Neg",
        "Sigmoid",
        "Tanh",
        "Erf",
        "LeakyRelu",
        "HardSigmoid",
        "Identity",
        "Dropout",
    )
    for _ in range(d.one_of(1, 1, 2)):
        (x,) = d.op(d.one_of(*names), 1, x)
    return x


def clamps(d: Draft, x: Tensor) -> Tensor:
    for _ in range(d.one_of(1, 1, 2)):
        low, high = d.one_of(None, 0.0, 0.0, -1.0, 0.7), d.one_of(None, 6.0, 0.5, -0.2)
        x = d.Relu(x) if d.chance(0.5) else d.Clip(x, min=low, max=high)
    return x


def casts(d: Draft, x: Tensor) -> Tensor:
    for _ in range(d.one_of(1, 2)):
        x = d.Cast(x, to=d.one_of(1, 1, 6, 7, 9, 10, 11))
    return d.Cast(x, to=1)


def choice(d: Draft, x: Tensor) -> Tensor:
    mask = d.one_of(d.Greater, d.Less)(x, operand_for(d, x))
    mask = d.one_of(mask, d.Not(mask), np.array(True), np.zeros([1] * (x.rank + 1), bool))
    return d.Where(mask, x, d.one_of(x, operand_for(d, x)))


def linear(d: Draft, x: Tensor) -> Tensor:
    width = d.one_of(1, 4, 4, x.size(-1))
    w = weight(d, x.size(-1), width, axis=1)
    y, offsets = d.MatMul(x, w), bias(d, x, w, width)
    return y if offsets is None else d.Add(*[y, offsets][:: d.one_of(1, -1)])


def gemm(d: Draft, x: Tensor) -> Tensor:
    x = x if x.rank == 2 else d.Flatten(x, axis=d.one_of(1, max(x.rank - 1, 0)))
    flip_x, flip_w = d.one_of(0, 0, 0, 1), d.one_of(0, 1)
    w = weight(d, *[x.size(1 - flip_x), 4][:: -1 if flip_w else 1], axis=1 - flip_w)
    factors = {name: d.one_of(1.0, 1.0, 1.0, 0.5, -2.0) for name in ("alpha", "beta")}
    return _finished(d, d.Gemm(x, w, bias(d, x, w, 4), transA=flip_x, transB=flip_w, **factors))


def convolution(d: Draft, x: Tensor) -> Tensor:
    window, channels = _window(d, x), x.size(1)
    groups = d.one_of(1, 1, channels)
    outputs = groups * d.one_of(1, 2, 4 if groups == 1 else 1)
    if d.chance(0.15):
        w = weight(d, channels, outputs // groups, *window["kernel_shape"], axis=1)
        return _finished(d, d.ConvTranspose(x, w, d.normal(outputs), group=groups, **window))
    x, w = _padded(d, x), weight(d, outputs, channels // groups, *window["kernel_shape"])
    dilations = d.one_of(None, None, [2] * (x.rank - 2))
    y = d.Conv(x, w, bias(d, x, w, outputs), group=groups, dilations=dilations, **window)
    return _finished(d, y)


def pool(d: Draft, x: Tensor) -> Tensor:
    window = _window(d, x) | {"ceil_mode": d.one_of(0, 0, 1)}
    if d.chance(0.2):
        return d.GlobalAveragePool(x)
    if d.chance(0.5):
        return d.MaxPool(_padded(d, x), **window)
    return d.AveragePool(_padded(d, x), count_include_pad=d.one_of(0, 1), **window)


def reduction(d: Draft, x: Tensor) -> Tensor:
    operator = d.one_of("ReduceMean", "ReduceMean", "ReduceSum", "ReduceMax")
    return d.op(operator, 1, x, axes=[d.axis(x)], keepdims=d.one_of(0, 1, 1))[0]


def softmax(d: Draft, x: Tensor) -> Tensor:
    return d.Softmax(x, axis=d.axis(x))


def layer_normalization(d: Draft, x: Tensor) -> Tensor:
    last = x.rank - 1
    first, second = (d.one_of(last, last, last, d.axis(x)) for _ in range(2))
    centered = d.Sub(x, d.ReduceMean(x, axes=[first]))
    squares = d.Mul(centered, centered) if d.chance(0.3) else d.Pow(centered, 2.0)
    spread = d.Sqrt(d.Add(d.ReduceMean(squares, axes=[second]), d.one_of(1e-5, 1e-2)))
    y = d.Div(centered, spread)
    y = d.Mul(y, d.one_of(d.normal(x.size(-1)), operand_for(d, x))) if d.chance(0.8) else y
    return d.Add(y, d.normal(x.size(-1))) if d.chance(0.8) else y


def gelu(d: Draft, x: Tensor) -> Tensor:
    gate = d.Add(d.Erf(d.Div(x, d.one_of(2**0.5, 2**0.5, 1.42))), d.one_of(1.0, 1.0, 1.0, 1.01))
    return d.Mul(d.Mul(x, gate), 0.5) if d.chance(0.5) else d.Mul(d.Mul(x, 0.5), gate)


def attention(d: Draft, x: Tensor) -> Tensor:
    if x.rank != 3:
        raise Unfit

    def heads(*order: int) -> Tensor:
        projected = d.Add(d.MatMul(x, weight(d, x.size(-1), 8, axis=1)), d.normal(8))
        return d.Transpose(d.Reshape(projected, [0, 0, 2, 4]), perm=order)

    scores = d.Div(d.MatMul(heads(0, 2, 1, 3), heads(0, 2, 3, 1)), d.one_of(2.0, 2.0, -3.0))
    scores = d.Add(scores, operand_for(d, scores)) if d.chance(0.5) else scores
    mixed = d.MatMul(d.Softmax(scores, axis=d.one_of(3, 3, 3, 2)), heads(0, 2, 1, 3))
    return d.Reshape(d.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, 8])


def _window(d: Draft, x: Tensor) -> dict[str, Any]:
    if (spatial := x.rank - 2) not in (1, 2):
        raise Unfit
    kernel = [d.one_of(1, 2, 3) for _ in range(spatial)]
    window = {"kernel_shape": kernel, "strides": [d.one_of(1, 1, 2)] * spatial}
    if d.chance(0.15):
        return window | {"auto_pad": d.one_of("SAME_UPPER", "SAME_LOWER", "VALID")}
    return window | {"pads": [d.random.randrange(size) for size in kernel * 2]}


def _padded(d: Draft, x: Tensor) -> Tensor:
    if d.chance(0.7):
        return x
    pads = [d.one_of(0, 1, 1) if axis > 1 else 0 for axis in [*range(x.rank)] * 2]
    filling = {"constant_value": d.one_of(None, 0.0, 1.0)} if d.opset > 10 else {}
    return d.Pad(x, pads=pads, mode=d.one_of("constant", "constant", "edge"), **filling)


def _finished(d: Draft, y: Tensor) -> Tensor:
    """With what usually folds into a layer."""
    if d.chance(0.25 * (1 - d.quantizes)):
        scale, offset, mean, variance = d.normal(4, y.size(1))
        y = d.BatchNormalization(y, scale, offset, mean, variance**2 + 0.1, epsilon=1e-3)
    return with_constants(d, y) if d.chance(0.3) else y


SAME_SHAPE = (combined, unary, clamps, casts, softmax, gelu, layer_normalization, with_constants)
OTHERS = (choice, linear, gemm, convolution, convolution, pool, reduction, attention)
