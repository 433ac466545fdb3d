"""OpenVINO as it runs on x86 without VNNI, whichever CPU this is."""

import platform

import numpy as np
import pytest

import qpasses
from qpasses.runtime.client import Runtime
from qpasses.runtime.program import Program
from tests.runtimes.forms import BATCH, FORMS, Form, pair, params, weight

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="not x86")

IMAGE = "float[2,8,6,6] x"


def layer(name, inputs, shape, body, kind="uint8", zero=None, axis=0):
    constants = f"{params('a', kind, zero=zero)}, {weight('int8', shape, True)}"
    dequantized = f"e = DequantizeLinear<axis={axis}>(w, ws, wz) "
    return Form(name, inputs, constants, pair("x", "d", "a") + dequantized + body)


def product(name, kind, zero):
    constants = f"{params('a', 'uint8', 0.005, 0)}, {params('o', kind, 0.005, zero)}"
    body = f"{pair('x', 'd', 'a')} n = Abs(x) {pair('n', 'e', 'o')} t = Transpose<perm=[0,2,1]>(e)"
    return Form(name, BATCH, constants, f"{body} y = MatMul(d, t)")


SATURATING = [
    *(form for form in FORMS if "int8 x int8" in form.name and "QGemm" not in form.name),
    layer("symmetric input", IMAGE, "8,8,1,1", "y = Conv(d, e)", "int8", 0),
    layer("groups", IMAGE, "8,4,3,3", "y = Conv<group=2>(d, e)"),
    layer("pooled", IMAGE, "8,8,3,3", "p = MaxPool<kernel_shape=[2,2]>(d) y = Conv(p, e)"),
    layer("turned weight", BATCH, "8,32", "t = Transpose(e) y = MatMul(d, t)"),
    layer(
        "cast weight", BATCH, "32,8", "c = Cast<to=1>(w) m = Mul(c, ws) y = MatMul(d, m)", axis=1
    ),
    product("int8 product", "int8", 0),
    product("symmetric uint8 product", "uint8", 128),
]
SAFE = [
    layer("depthwise", IMAGE, "8,1,3,3", "y = Conv<group=8>(d, e)"),
    layer("float input", BATCH, "32,8", "t = Tanh(d) y = MatMul(t, e)", axis=1),
    product("asymmetric product", "uint8", 0),
]


@pytest.fixture(scope="module")
def without_vnni():
    with pytest.MonkeyPatch.context() as patch, Runtime("openvino") as runtime:
        patch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
        runtime.run(Program.of(SAFE[0].model()), [])  # The child starts now.
        patch.undo()
        yield runtime


@pytest.fixture(scope="module")
def error(without_vnni):
    with Runtime() as onnxruntime:

        def error(model, form):
            runs = ((onnxruntime, form.model(full_range=True)), (without_vnni, model))
            wanted, got = (on.run(Program.of(m), [form.sample()])[0]["y"] for on, m in runs)
            return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)

        yield error


def optimized(model, **options):
    return qpasses.optimize(model, target="openvino", verify=False, **options)


@pytest.mark.parametrize("form", SATURATING, ids=lambda form: form.name)
def test_a_layer_saturates_only_if_it_was_meant_for_vnni(form, error):
    model = form.model(full_range=True)
    assert error(optimized(model).to_proto(), form) < 2e-3
    assert error(optimized(model, cpu="vnni").to_proto(), form) > 5e-3


@pytest.mark.parametrize("form", SAFE, ids=lambda form: form.name)
def test_a_layer_that_cannot_saturate_is_left(form, error):
    model = form.model(full_range=True)
    result = optimized(model).to_proto()
    assert result == optimized(model, cpu="vnni").to_proto()
    assert error(result, form) < 2e-3


@pytest.mark.parametrize("cpu", [None, "vnni"])
def test_a_host_without_vnni_writes_the_same_file(cpu, monkeypatch):
    model = SATURATING[0].model(full_range=True)
    here = qpasses.optimize(model, target="openvino", cpu=cpu)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    there = qpasses.optimize(model, target="openvino", cpu=cpu)
    assert there.to_proto() == here.to_proto()
    assert there.report["deployment"]["status"] == ("not run" if cpu else "passed")
