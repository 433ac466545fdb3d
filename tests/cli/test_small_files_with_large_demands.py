"""A few hundred bytes cannot make a run allocate gigabytes or go on for ever."""

import subprocess
import sys

import pytest

from tests.support.command import saved

resource = pytest.importorskip("resource", reason="the memory cap is POSIX's")

GIGABYTE = 2**30
VAST = """<int64[2] vast = {100000, 100000}, int64 far = {9999999999},
           int64 zero = {0}, int64 one = {1}>"""
MODELS = {
    "filled": "k = ConstantOfShape(vast)  s = ReduceSum<keepdims = 0>(k)",
    "expanded": "f = Cast<to = 1>(one)  k = Expand(f, vast)  s = ReduceSum<keepdims = 0>(k)",
    "counted": "r = Range(zero, far, one)  k = Cast<to = 1>(r)  s = ReduceSum<keepdims = 0>(k)",
    "looped": """f = Cast<to = 1>(one)
        s = Loop(far, , f) <body = b (int64 i, bool c, float a) => (bool d, float n) {
          d = Identity(c)  n = Sin(a) }>""",
}


def optimize_capped(path, *flags):
    """The exit code, the error, and the peak resident bytes of the process or its child."""
    script = """if True:
        import resource, subprocess, sys
        resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
        code = subprocess.call([sys.executable, "-m", "qpasses", "optimize", *sys.argv[1:]])
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        print(code, peak * (1 if sys.platform == "darwin" else 1024))
    """
    command = [sys.executable, "-c", script, path, path.with_name("out.onnx"), "--quiet", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    code, peak = map(int, done.stdout.split())
    return code, done.stderr, peak


@pytest.mark.parametrize("name", MODELS)
def test_folding_leaves_it_alone(tmp_path, name):
    text = f"g (float[2] x) => (float[2] y) {VAST} {{ {MODELS[name]}  y = Add(x, s) }}"
    code, error, peak = optimize_capped(saved(tmp_path / "m.onnx", text), "--no-verify")
    assert (code, error) == (0, "") and peak < GIGABYTE / 2


def test_a_vast_input_is_not_generated(tmp_path):
    text = "g (float[99999, 99999] x) => (float[99999, 99999] y) { a = Relu(x)  y = Relu(a) }"
    code, error, peak = optimize_capped(saved(tmp_path / "m.onnx", text))
    assert (code, error.count("\n")) == (5, 1) and peak < GIGABYTE / 2
