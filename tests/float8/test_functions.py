"""The ONNX functions and their numpy statement, on onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx_ir import DataType

import qpasses
from qpasses.base.errors import UsageError
from qpasses.testing import parse_model
from qpasses_rules.float8 import TYPES, functions, quantize, spread
from tests.support.running import outputs_of

E4M3FN = TYPES["e4m3fn"]
KNOWN = {
    "e4m3fn": (100.057724, 0.02737033, [36, 72, 112, 144]),
    "e4m3fnuz": (54.26635, 0.050466135, [20, 40, 60, 80]),
    "e5m2": (9535.286, 0.00028720824, [3584, 7168, 10240, 14336]),
    "e5m2fnuz": (9403.499, 0.00029123339, [3584, 7168, 10240, 14336]),
}
VARIANTS = ("plain", "ignoring_nan", "attribute", "by_maximum")


def calling(variant, dtype, opset=19, element="float"):
    """A model that calls the function twice, so that no target inlines it just to be tidy."""
    if variant == "attribute":
        function, attribute = functions.ignoring_nan(opset=opset), f"<to = {int(dtype)}>"
    else:
        function, attribute = getattr(functions, variant)(dtype, opset), ""
    call = f"{functions.DOMAIN.domain}.{function.name}{attribute}"
    model = parse_model(
        f"""g ({element}[n] x) => (float[n] y, float scale, float zero, float[n] again) {{
          codes, scale, zero_point = {call}(x)
          y = Cast<to = 1>(codes)
          zero = Cast<to = 1>(zero_point)
          real = DequantizeLinear(codes, scale, zero_point)
          codes2, scale2, zero_point2 = {call}(real)
          again = DequantizeLinear(codes2, scale2, zero_point2)
        }}""",
        opset,
    )
    model.functions.append(function.to_function_proto())
    onnx.checker.check_model(model, full_check=True)
    return model


def run(variant, dtype, x):
    found = outputs_of(calling(variant, dtype), x=np.float32(x))
    assert found["zero"] == 0
    return found["y"], found["scale"]


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("variant", VARIANTS[:3])
def test_known_values(variant, name):
    constant, scale, codes = KNOWN[name]
    assert spread(TYPES[name]) == np.float32(constant)
    y, found = run(variant, TYPES[name], [1, 2, 3, 4])
    assert (y.tolist(), found) == (codes, pytest.approx(scale, rel=2e-7))


@pytest.mark.parametrize("dtype", TYPES.values())
@pytest.mark.parametrize("variant", VARIANTS)
def test_equals_the_numpy_statement(variant, dtype):
    x = np.random.default_rng(0).standard_t(2, 20_000) * np.logspace(-7, 0, 20_000)
    codes, scale = quantize(x, dtype, "max" if variant == "by_maximum" else "rms")
    y, found = run(variant, dtype, x)
    assert found == scale
    np.testing.assert_array_equal(y, codes.astype(np.float32))


@pytest.mark.parametrize("dtype", TYPES.values())
@pytest.mark.parametrize("variant", VARIANTS)
def test_zeros_give_zeros(variant, dtype):
    y, scale = run(variant, dtype, [0, 0, 0])
    assert (y.tolist(), scale) == ([0, 0, 0], 1)


@pytest.mark.parametrize("variant", ["ignoring_nan", "attribute"])
def test_nan_is_left_out_of_the_scale(variant):
    y, scale = run(variant, E4M3FN, [1, np.nan, 3])
    np.testing.assert_array_equal(y, [44, np.nan, 128])
    assert scale == pytest.approx(0.02234778)
    assert scale == quantize([1, np.nan, 3], E4M3FN)[1]


def test_nan_spreads_through_the_plain_variant():
    assert np.isnan(run("plain", E4M3FN, [1, np.nan, 3])[0]).all()


@pytest.mark.parametrize(("variant", "restored"), [("plain", 0.448), ("by_maximum", 1)])
def test_an_outlier(variant, restored):
    y, scale = run(variant, E4M3FN, [1] + [0] * 99)
    assert y[0] * scale == pytest.approx(restored, rel=1e-3)


@pytest.mark.parametrize(
    ("element", "x"), [("float16", np.float16(300)), ("float", np.float32(1e20))]
)
def test_squares_do_not_overflow(element, x):
    found = outputs_of(calling("plain", E4M3FN, element=element), x=np.array([x, x]))
    assert found["scale"] == pytest.approx(float(x) / spread(E4M3FN))


@pytest.mark.parametrize("target", ["generic", "onnxruntime", "standard", "qdq", "arithmetic"])
@pytest.mark.parametrize("variant", ["plain", "attribute"])
def test_a_model_that_calls_them_is_optimized(variant, target):
    result = qpasses.optimize(calling(variant, E4M3FN, opset=21), target=target)
    assert result.report["validation"]["status"] == "exact"
    if target not in ("generic", "onnxruntime"):
        assert {node.domain for node in result.to_proto().graph.node} == {""}


@pytest.mark.parametrize("make", [functions.plain, functions.ignoring_nan, functions.by_maximum])
def test_bad_arguments_are_named(make):
    with pytest.raises(UsageError, match="not one of the four float8 types"):
        make(DataType.INT8)
    with pytest.raises(UsageError, match="opset 18 has no float8"):
        make(E4M3FN, 18)
