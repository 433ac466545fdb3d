"""Operators that only move data, in the chains and with the shape arithmetic of exported models."""

from typing import Any

import numpy as np

from tools.fuzzing.draft import Draft, Tensor

_END = 2**63 - 1


def transposes(d: Draft, x: Tensor) -> Tensor:
    order = d.random.sample(range(x.rank), x.rank) or None
    y = d.Transpose(x, perm=d.one_of(order, order, None))
    if order is None or d.chance(0.4):
        return y
    y = d.one_of(d.Relu, d.Identity)(y) if d.chance(0.4) else y
    return d.Transpose(y, perm=d.one_of(np.argsort(order).tolist(), order))


def reshapes(d: Draft, x: Tensor) -> Tensor:
    for _ in range(d.one_of(1, 2, 3)):
        kept = [0] * d.random.randint(0, x.rank)
        own = [size if isinstance(size, int) else 0 for size in x.shape]
        match d.one_of("reshape", "reshape", "flatten", "unsqueeze", "squeeze"):
            case "reshape":
                shape = d.one_of([*kept, -1], [*kept, 2, -1], [-1, *own[-1:]], [1, -1], own)
                x = d.Reshape(x, np.array(shape, np.int64))
            case "flatten":
                x = d.Flatten(x, axis=len(kept))
            case "unsqueeze":
                x = d.Unsqueeze(x, axes=d.one_of([len(kept)], [0, x.rank + 1], [-1]))
            case _:
                ones = [axis for axis, size in enumerate(x.shape) if size == 1]
                x = d.Squeeze(x, axes=d.one_of(None, ones[:1] or None))
    return x


def computed_shape(d: Draft, x: Tensor) -> Tensor:
    """A Reshape, Expand or new tensor whose sizes are read from x one by one."""
    shape = d.Shape(x)
    sizes: list[Any] = [
        d.Gather(shape, d.one_of(axis, axis - x.rank)) for axis in range(x.rank)
    ] or [1]
    if len(sizes) > 1 and d.chance(0.5):
        sizes[:2] = [d.Mul(*sizes[:2])]
    sizes[-1] = d.one_of(
        lambda size: size,
        lambda size: d.Sub(d.Add(size, 1), 1),
        lambda size: d.Div(d.Mul(size, 3), d.one_of(3, 3, 2)),
        lambda size: d.Cast(d.Cast(size, to=d.one_of(1, 6)), to=7),
    )(sizes[-1])
    if d.chance(0.3):
        d.random.shuffle(sizes)
    if d.chance(0.15):
        return d.Add(x, d.Cast(d.Range(0, sizes[-1], 1), to=1))
    target = d.Concat(*(d.Unsqueeze(size, axes=[0]) for size in sizes), axis=0)
    if d.chance(0.3):
        return d.Add(x, d.ConstantOfShape(target)) if d.chance(0.5) else d.Expand(x, target)
    return d.Reshape(x, target)


def slices(d: Draft, x: Tensor) -> Tensor:
    axis = d.axis(x)
    for _ in range(d.one_of(1, 2)):
        start, end, step = d.one_of(
            (0, _END, 1), (1, _END, 1), (0, -1, 1), (-2, 100, 1), (0, 3, 1), (0, _END, 2),
            (-1, -_END, -1), (2, 0, -1),
        )  # fmt: skip
        x = d.Slice(x, [start], [end], [d.one_of(axis, d.axis(x))], [step])
    return x


def concats(d: Draft, x: Tensor) -> Tensor:
    other, axis = d.pick(lambda one: one.dtype == x.dtype and one.shape == x.shape), d.axis(x)
    y = d.Concat(*d.one_of([x], [x, other], [other, x, x]), axis=axis)
    return d.Concat(y, d.one_of(x, y), axis=d.one_of(axis, d.axis(x))) if d.chance(0.4) else y


def split(d: Draft, x: Tensor) -> Tensor:
    axis = d.axis(x)
    parts = d.op("Split", 2, x, axis=axis, split=[1, x.size(axis) - 1])
    return d.Concat(*parts[:: d.one_of(1, -1)], axis=axis) if d.chance(0.5) else parts[1]


def gather(d: Draft, x: Tensor) -> Tensor:
    return d.Gather(x, d.one_of(0, -1, [0], [1, 0], [[0, -1], [0, 0]]), axis=d.axis(x))


def enlarged(d: Draft, x: Tensor) -> Tensor:
    factors = [d.one_of(1, 1, 2) for _ in range(x.rank)]
    match d.one_of("tile", "expand", "pad", "resize"):
        case "tile":
            return d.Tile(x, np.array(factors, np.int64))
        case "expand":
            return d.Expand(x, [d.one_of(1, 2), *[1] * d.random.randint(0, x.rank)])
        case "pad":
            return d.Pad(x, pads=[d.one_of(0, 0, 1, -1) for _ in range(2 * x.rank)] or None)
    region = {"roi": np.zeros(0, np.float32)} if d.opset > 10 else {}
    scales = np.array([1, 1, *factors[2:]], np.float32)
    return d.Resize(x, scales=scales, mode=d.one_of("nearest", "linear"), **region)


ALL = (transposes, reshapes, computed_shape, slices, concats, split, gather, enlarged)
