"""Resize, one axis at a time, for the ranks and scales that a runtime's own kernel lacks."""

from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at
from qpasses.graph.sizes import rank
from qpasses.rewrite import ROUNDING, Builder, Const, any_of, known, lowering, require

FLOAT, INT64 = DataType.FLOAT, DataType.INT64
_FIRST_OPSET_WITH_COORDINATES = 11
_COORDINATES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")


def scales_by_axis(resize: Node) -> dict[int, float] | None:
    """Give each scale other than 1, if the scales are stated and constant."""
    scales, count = Const.of(input_at(resize, 2)), rank(resize.inputs[0])
    if scales is None or not scales.size or not count:
        return None
    stated = zip(attribute(resize, "axes") or range(count), scales.array.tolist(), strict=True)
    return {axis % count: scale for axis, scale in stated if scale != 1}


@lowering(any_of("Resize"), numerics=ROUNDING)
def resize_by_gather(b: Builder, x: Value) -> Value:
    """Resize gathers the nearest element along each axis, or blends the two that are nearest."""
    require(b.opset >= _FIRST_OPSET_WITH_COORDINATES, "the scales are not stated and constant")
    scales = known(scales_by_axis(b.root), "the scales are not stated and constant")
    mode = attribute(b.root, "mode")
    blends = mode == "linear" and x.dtype == FLOAT and not attribute(b.root, "antialias")
    require(blends or mode == "nearest", "it is neither nearest nor plain linear in float32")
    is_known = attribute(b.root, "coordinate_transformation_mode") in _COORDINATES
    require(is_known, "its coordinates are cropped or shifted")
    shape, count = b.Shape(x), known(rank(x), "the scales are not stated and constant")
    for axis, scale in scales.items():
        size = b.Gather(shape, axis)
        last = b.Sub(b.Cast(size, to=FLOAT), 1.0)
        places = b.Min(b.Max(_coordinates(b, size, scale), 0.0), last)
        if not blends:
            x = b.Gather(x, b.Cast(_nearest(b, places), to=INT64), axis=axis)
            continue
        below = b.Floor(places)
        low, high = (
            b.Gather(x, b.Cast(side, to=INT64), axis=axis) for side in (below, b.Ceil(places))
        )
        share = b.Reshape(b.Sub(places, below), [-1] + [1] * (count - 1 - axis))
        x = b.Add(b.Mul(low, b.Sub(1.0, share)), b.Mul(high, share))
    return x


def _coordinates(b: Builder, size: Value, scale: float) -> Value:
    """Give the place in the input of each element of the result."""
    real_size = b.Cast(size, to=FLOAT)
    if scale.is_integer():
        length = b.Mul(size, int(scale))
    elif (divisor := round(1 / scale)) and 1 <= divisor * scale <= 1 + 2.0**-23:
        length = b.Div(size, divisor)  # A runtime can follow this through the graph.
    else:
        length = b.Cast(b.Mul(real_size, scale), to=INT64)
    steps = b.Cast(b.Range(0, length, 1), to=FLOAT)
    transformation = attribute(b.root, "coordinate_transformation_mode")
    if transformation == "asymmetric":
        return b.Div(steps, scale)
    gaps = b.Sub(b.Cast(length, to=FLOAT), 1.0)
    if transformation == "align_corners":
        return b.Div(b.Mul(steps, b.Sub(real_size, 1.0)), b.Max(gaps, 1.0))
    centers = b.Sub(b.Div(b.Add(steps, 0.5), scale), 0.5)
    # PyTorch takes a result of one element from the first.
    return centers if transformation == "half_pixel" else b.Mul(centers, b.Min(gaps, 1.0))


def _nearest(b: Builder, places: Value) -> Value:
    mode = attribute(b.root, "nearest_mode")
    if mode == "round_prefer_floor":
        return b.Ceil(b.Sub(places, 0.5))
    if mode == "round_prefer_ceil":
        return b.Floor(b.Add(places, 0.5))
    return b.Floor(places) if mode == "floor" else b.Ceil(places)
