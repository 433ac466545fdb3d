"""What inference must see, and what it must not believe."""

import numpy as np
import pytest

from qpasses.graph.contents import contents
from qpasses.graph.inference.engine import Inference
from qpasses.graph.sizes import dims, static_size
from qpasses.model.normalize import to_ir
from qpasses.model.stored import read
from qpasses.testing import parse_model


def inferred(inputs, constants, body, opset=21):
    text = f"g ({inputs}) => (float[] y) <{constants}> {{ {body} }}"
    model = to_ir(read(parse_model(text, opset)))
    Inference().infer_model(model)
    values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
    return {value.name: value for value in values}


@pytest.mark.parametrize(
    ("constants", "body"),
    [
        ("float[1,1,3] w = {1, 1, 1}", "y = Conv<pads=[1,1]>(x, w)"),
        (
            "float[1,1,2] w = {1, 1}",
            "up = ConvTranspose<strides=[2]>(x, w)  y = Conv<strides=[2]>(up, w)",
        ),
        (
            "int64[6] pads = {0,0,2,0,0,0}, int64[1] two = {2}, int64[1] end = {9999999999}",
            "p = Pad(x, pads)  y = Slice(p, two, end, two)",
        ),
        (
            "int64[1] flat = {-1}",
            "f = Reshape(x, flat)  s = Shape(x)  y = Reshape(f, s)",
        ),
        (
            "float[8] table = {1,2,3,4,5,6,7,8}, int64[1] zero = {0}",
            "n = Shape<start=2>(x)  part = Slice(table, zero, n)  y = Add(x, part)",
        ),
        (
            "int64[1] zero = {0}",
            "s = Shape(x)  narrow = Cast<to=6>(s)  wide = Cast<to=7>(narrow)"
            "  y = ConstantOfShape(wide)",
        ),
    ],
)
def test_a_dynamic_shape_is_recognised_again(constants, body):
    values = inferred("float[batch,1,time] x", constants, body)
    assert dims(values["y"]) == dims(values["x"])


def test_a_cache_grows_by_the_new_tokens():
    values = inferred("float[n] past, float[m] x", "float k = {1}", "y = Concat<axis=0>(past, x)")
    assert dims(values["y"])[0] - dims(values["past"])[0] == dims(values["x"])[0]


@pytest.mark.parametrize("size", ["?", "unk"])
def test_unnamed_sizes_need_not_agree(size):
    values = inferred(f"float[{size}] a, float[{size}] b", "float k = {1}", "y = Add(a, b)")
    assert len({dims(value) for value in values.values()}) == 3


def test_a_stored_shape_is_not_believed():
    values = inferred("float[n] x", "float[1] r", "r = Relu(x)  y = Neg(r)")
    assert dims(values["y"]) == dims(values["x"])


def test_int32_arithmetic_on_sizes_may_wrap_around():
    body = "s = Shape(x)  n = Cast<to=6>(s)  area = Mul(n, n)  y = Cast<to=1>(area)"
    values = inferred("float[n] x", "float k = {1}", body)
    assert contents(values["n"]) == dims(values["x"])
    assert contents(values["area"]) is None


def test_the_type_is_known_where_onnx_gives_up_on_the_shape():
    body = "y = STFT(x, step, , step)"
    values = inferred("float[1,n] x", "int64 step = {4}", body)
    assert values["y"].dtype == values["x"].dtype


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("ij,ij->ij", (1, 3), (4, 3)),
        ("...ij, ...jk -> ...ik", (1, 2, 3), (6, 5, 3, 4)),
        ("kj,ja", (2, 3), (3, 4)),
        ("i...,...", (2, 3), (5, 1)),
        ("ii,j->", (2, 2), (3,)),
    ],
)
def test_einsum_broadcasts(equation, left, right):
    inputs = f"float{list(left)} a, float{list(right)} b"
    values = inferred(inputs, "float k = {1}", f'y = Einsum<equation="{equation}">(a, b)')
    assert dims(values["y"]) == np.einsum(equation, np.ones(left), np.ones(right)).shape


@pytest.mark.parametrize(("opset", "call"), [(7, "<scales=[2.0, 1.3]>(x)"), (9, "(x, s)")])
def test_a_size_that_float32_and_float64_scale_differently_is_unknown(opset, call):
    values = inferred("float[3,10] x", "float[2] s = {2, 1.3}", f"y = Upsample{call}", opset)
    assert [static_size(values["y"], axis) for axis in (0, 1)] == [6, None]


@pytest.mark.parametrize(
    "call",
    [
        "Squeeze(x, none)",
        'MaxPool<kernel_shape=[1], strides=[3], ceil_mode=1, auto_pad="SAME_UPPER">(x)',
    ],
)
def test_a_shape_that_onnx_and_onnxruntime_dispute_is_unknown(call):
    values = inferred("float[1,1,5] x", "int64[0] none = {}", f"y = {call}")
    assert static_size(values["y"], -1) is None
