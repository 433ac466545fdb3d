"""The child survives what a model does to it, serves several threads, and dies with its parent."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qpasses.runtime.client import RunFailure, Runtime
from qpasses.runtime.messages import Cause, Held, Lost
from qpasses.runtime.program import Program
from qpasses.testing import parse_model


def program(text):
    return Program.of(parse_model(text))


NEGATE = program("g (float[2] x) => (float[2] y) { y = Neg(x) }")
ABORTS = program("""g () => (uint8[1] y) <uint8[1] x = {1}, float s = {1}, uint8 z = {0}> {
  y = com.microsoft.QLinearSigmoid(x, s, z, s)
}""")
ENDLESS = program("""g () => (int64 y) <bool yes = {1}, int64 x = {0}> {
  y = Loop<body = b (int64 i, bool go, int64 v) => (bool on, int64 w) {
    on = Identity(go)
    w = Neg(v)
  }>("", yes, x)
}""")


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as shared:
        yield shared


def negated(runtime, number):
    return runtime.run(NEGATE, [{"x": np.full(2, number, np.float32)}])[0]["y"][0]


@pytest.mark.parametrize(
    ("model", "feeds", "cause"),
    [
        (program("g (float x) => (float y) { y = vendor.Plugin(x) }"), {}, Cause.UNSUPPORTED),
        (program("g (float x) => (bool y) { y = Neg(x) }"), {}, Cause.MISTYPED),
        (NEGATE, {"x": np.zeros(3, np.float32)}, Cause.INPUTS),
        (ABORTS, {}, Cause.ABORT),
        (ENDLESS, {}, Cause.LIMIT),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_failure_has_its_cause_and_the_next_run_works(runtime, model, feeds, cause):
    seconds = 0.05 if cause == Cause.LIMIT else None
    with pytest.raises(RunFailure) as caught, runtime.load(model, seconds=seconds) as session:
        session.run(feeds)
    assert caught.value.cause == cause
    assert negated(runtime, 1) == -1


def test_threads_get_their_own_answers(runtime):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda number: negated(runtime, number), range(40)))
    assert answers == [-number for number in range(40)]


def test_a_long_run_holds_up_no_other_and_ends_on_close():
    with ThreadPoolExecutor(1) as pool:
        with Runtime() as runtime:
            endless = pool.submit(runtime.load(ENDLESS, capped=False).run, {})
            assert [negated(runtime, number) for number in range(5)] == [0, -1, -2, -3, -4]
        assert isinstance(endless.exception(), RunFailure)


def test_a_run_outlives_the_aborts_of_another_thread():
    slow = program("""g (int64 n) => (int64 y) <bool yes = {1}, int64 x = {1}> {
      y = Loop<body = b (int64 i, bool go, int64 v) => (bool on, int64 w) {
        on = Identity(go)
        w = Neg(v)
      }>(n, yes, x)
    }""")
    with Runtime() as runtime, ThreadPoolExecutor(1) as pool:
        innocent = pool.submit(runtime.run, slow, [{"n": np.array(50_000)}])
        for _ in range(3):
            with pytest.raises(RunFailure):
                runtime.run(ABORTS, [{}])
        assert innocent.result()[0]["y"] == 1


def test_a_session_is_loaded_again_after_an_abort(runtime):
    sample = {"x": np.ones(2, np.float32)}
    with runtime.load(NEGATE) as session:
        session.run(sample)
        with pytest.raises(RunFailure):
            runtime.run(ABORTS, [{}])
        assert session.run(sample)["y"].tolist() == [-1, -1]


def test_a_large_result_stays_in_the_child_and_goes_with_it():
    wide = program("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    with Runtime() as runtime, runtime.load(wide) as session:
        (first,) = session.run_all([{"x": np.ones(100_000, np.float32)}], holds=True)
        assert isinstance(first["y"], Held)
        assert runtime.call(np.sum, first["y"]) == -100_000
        assert session.run({"x": first["y"]})["y"].min() == 1
        with pytest.raises(RunFailure):
            runtime.run(ABORTS, [{}])
        with pytest.raises(Lost):
            runtime.fetch(first["y"])


PARENT = """
import onnx, subprocess, sys, threading
from qpasses.runtime.program import Program
from qpasses.runtime.client import Runtime

class Sharing(subprocess.Popen):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords | {"stderr": sys.stdout})

subprocess.Popen = Sharing
models = (onnx.load_from_string(bytes.fromhex(text)) for text in sys.argv[1:])
runtime, (endless, quick) = Runtime(), map(Program.of, models)
threading.Thread(target=runtime.load(endless, capped=False).run, args=[{}]).start()
for _ in range(20):
    runtime.run(quick, [])
print("busy", flush=True)
"""


def test_a_busy_child_dies_with_a_parent_that_is_killed():
    """The child shares the parent's stdout here, which therefore ends only when both have."""
    models = (one.model.SerializeToString().hex() for one in (ENDLESS, NEGATE))
    command = [sys.executable, "-c", PARENT, *models]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline().strip() == b"busy"
        parent.kill()
        parent.communicate(timeout=60)
