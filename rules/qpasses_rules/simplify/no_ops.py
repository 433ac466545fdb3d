"""Nodes that give back their input."""

from onnx_ir import Value

from qpasses.graph.contents import contents
from qpasses.graph.layout import RESHAPING
from qpasses.graph.operators import attribute, input_at, operand
from qpasses.graph.sizes import dims
from qpasses.graph.slices import pads_nothing, windows
from qpasses.rewrite import EXACT, Builder, Const, any_of, known, require, rule
from qpasses_rules.common.shapes import keeps_shape


@rule(lambda op, x: op.Identity(x), numerics=EXACT)
def drop_identity(b: Builder, x: Value) -> Value:
    """Remove an Identity."""
    return x


@rule(any_of("Dropout"), numerics=EXACT)
def drop_dropout(b: Builder, x: Value) -> Value:
    """Remove a Dropout that is not in training mode."""
    training = input_at(b.root, 2)
    require(training is None or contents(training) == (0,), "it may be in training mode")
    return x


@rule(any_of(*RESHAPING, "Expand", "Tile"), numerics=EXACT)
def drop_reshape(b: Builder, x: Value) -> Value:
    """Remove a Reshape, Expand or the like whose result has the shape of its input."""
    require(keeps_shape(b, x), "the shape may change")
    return x


@rule(any_of("Slice"), numerics=EXACT)
def drop_slice(b: Builder, x: Value) -> Value:
    """Remove a Slice that takes every element, forwards."""
    taken, shape = known(windows(b.root), "the bounds are unknown"), dims(x) or ()
    require(keeps_shape(b, x), "the shape may change")
    require(
        all(window.step > 0 or shape[window.axis] == 1 for window in taken), "it reverses an axis"
    )
    return x


@rule(lambda op, x, indices: op.Gather(x, indices), numerics=EXACT)
def drop_gather(b: Builder, x: Value, indices: Const) -> Value:
    """Remove a Gather that picks every position in order."""
    require(keeps_shape(b, x), "the shape may change")
    require(indices.array.tolist() == list(range(indices.size)), "the order changes")
    return x


@rule(lambda op, x, indices, updates: op.ScatterND(x, indices, updates), numerics=EXACT)
def drop_scatter(b: Builder, indices: Const, updates: Value) -> Value:
    """Replace a ScatterND that overwrites every row in order by its updates."""
    require(keeps_shape(b, updates), "the shape may change")
    rows = [[row] for row in range(indices.size)]
    overwrites = attribute(b.root, "reduction", "none") == "none"
    require(overwrites and indices.array.tolist() == rows, "it does not just overwrite in order")
    return updates


@rule(any_of("Pad"), numerics=EXACT)
def drop_pad(b: Builder, x: Value) -> Value:
    """Remove a Pad that adds and removes nothing."""
    require(pads_nothing(b.root), "some pad may not be 0")
    return x


@rule(
    lambda op, x: op.Concat(x),
    lambda op, x: op.Max(x),
    lambda op, x: op.Mean(x),
    lambda op, x: op.Min(x),
    lambda op, x: op.Sum(x),
    numerics=EXACT,
)
def drop_single_operand(b: Builder, x: Value) -> Value:
    """Remove a Concat, Max, Mean, Min or Sum of one operand."""
    return x


@rule(any_of("Split"), numerics=EXACT)
def drop_split(b: Builder, x: Value) -> Value:
    """Remove a Split into one part."""
    require(len(b.root.outputs) == 1, "there are several parts")
    return x


@rule(any_of("AveragePool", "MaxPool"), numerics=EXACT)
def drop_pool(b: Builder, x: Value) -> Value:
    """Remove a pool whose window is one element and visits each once."""
    steps = {*attribute(b.root, "kernel_shape"), *attribute(b.root, "strides", ())}
    require(steps == {1} and not any(attribute(b.root, "pads", ())), "the window does some work")
    return x


@rule(any_of("Resize"), numerics=EXACT)
def drop_resize(b: Builder, x: Value) -> Value:
    """Remove a Resize to the same size.

    A scale of 1.1 on a short axis keeps the size too, but moves the sampling points.
    """
    require(keeps_shape(b, x), "the shape may change")
    scales = Const.of(input_at(b.root, 1 if b.opset < 11 else 2))
    mode = attribute(b.root, "coordinate_transformation_mode", "")
    require(not mode.startswith("tf_") and (not scales or scales.is_all(1)), "it resamples")
    return x


@rule(any_of("Clip"), numerics=EXACT)
def drop_clip(b: Builder, x: Value) -> Value:
    """Remove a Clip of integers whose bounds are the ends of their type.

    On floats even a Clip without bounds does something: it makes infinities finite.
    """
    dtype = x.dtype if x.dtype and x.dtype.is_integer() else None
    dtype = known(dtype, "the type is not an integer")
    for position, end in ((1, int(dtype.min)), (2, int(dtype.max))):
        bound = input_at(b.root, position)
        constant = Const.of(bound)
        require(bound is None or (constant and constant.is_all(end)), "a bound may be reached")
    return x


@rule(lambda op, choice, yes, no: op.Where(choice, yes, no), numerics=EXACT)
def drop_where(b: Builder, choice: Const, yes: Value, no: Value) -> Value:
    """Replace a Where whose condition is the same everywhere by the operand it picks."""
    require(choice.is_all(True) or choice.is_all(False), "the condition varies")
    picked = yes if choice.is_all(True) else no
    require(keeps_shape(b, picked), "the shape may change")
    return picked


@rule(lambda op, x: op.Neg(op.Neg(x)), lambda op, x: op.Not(op.Not(x)), numerics=EXACT)
def drop_double_negation(b: Builder, x: Value) -> Value:
    """Remove two Neg or two Not in a row."""
    return x


@rule(
    lambda op, x: op.Abs(op.Abs(x)),
    lambda op, x: op.Ceil(op.Ceil(x)),
    lambda op, x: op.Floor(op.Floor(x)),
    lambda op, x: op.Relu(op.Relu(x)),
    lambda op, x: op.Round(op.Round(x)),
    lambda op, x: op.Sign(op.Sign(x)),
    numerics=EXACT,
)
def drop_repetition(b: Builder) -> Value:
    """Remove the second of two operators that change nothing when repeated."""
    return operand(b.root)
