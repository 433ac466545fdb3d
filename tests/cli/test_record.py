"""`record` keeps what a program feeds to onnxruntime, and changes nothing else."""

import ast
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import qpasses as api
from qpasses.base.options import Options
from qpasses.samples import recorder
from qpasses.samples.recorder import reservoir, tracer
from qpasses.samples.recording import read_recording
from qpasses.samples.resolve import resolved
from qpasses.testing import parse_model
from tests.support.command import saved

STREAM = """g (float[1, 4] x, float[1, 4] state) => (float[1, 4] y, float[1, 4] next) {
  next = Add(x, state)  y = Neg(next)
}"""
SWITCHED = "g (float[1, 4] x, bool first) => (float[1, 4] y) { y = Where(first, x, x) }"
FRAMES = np.random.default_rng(0).normal(size=(3, 1, 4)).astype(np.float32)
ZEROS = np.zeros((1, 4), np.float32)


@pytest.fixture
def stream(qpasses):
    return ort.InferenceSession(saved("stream.onnx", STREAM))


def plainly(session, x, state):
    return session.run(output_names=["next"], input_feed={"x": x.tolist(), "state": state})[0]


def with_ort_values(session, x, state):
    feeds = {k: ort.OrtValue.ortvalue_from_numpy(v) for k, v in {"x": x, "state": state}.items()}
    return session.run_with_ort_values(None, feeds)[1].numpy()


def bound_in_place(session, x, state):
    binding, late = session.io_binding(), np.empty_like(x)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, late.ctypes.data)
    binding.bind_ortvalue_input("state", ort.OrtValue.ortvalue_from_numpy(state))
    binding.bind_output("next", "cpu", 0, np.float32, state.shape, state.ctypes.data)
    late[:] = x
    session.run_with_iobinding(binding)
    return state


def asynchronously(_, x, state):
    options, done, results = ort.SessionOptions(), threading.Event(), []
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(Path("stream.onnx").read_bytes(), options)
    feeds = {"x": x, "state": state}
    session.run_async(None, feeds, lambda got, *_: (results.extend(got), done.set()), None)
    assert done.wait(30)
    return results[1]


@pytest.mark.parametrize("step", [plainly, with_ort_values, bound_in_place, asynchronously])
def test_each_way_to_run_gives_the_inputs_and_their_links(stream, step):
    state, original = ZEROS, ort.InferenceSession.run
    with api.record("samples"):
        for x in FRAMES:
            state = step(stream, x, state.copy())
    assert ort.InferenceSession.run is original and "QPASSES_RECORD" not in os.environ
    (session,) = read_recording(Path("samples"))
    *_, (first, second, third) = session.samples.values()
    assert np.array_equal([first["x"], second["x"], third["x"]], FRAMES)
    assert np.array_equal(third["state"], FRAMES[0] + FRAMES[1]) and not first.links
    assert third.links == {"state": (second.id[1], "next", [1, 4])}


def test_the_share_is_bounded_even_and_keeps_a_rare_kind_of_call(qpasses, monkeypatch):
    monkeypatch.setattr(reservoir, "MOST_SAMPLES", 40)
    session = ort.InferenceSession(saved("switched.onnx", SWITCHED))
    for start in (0, 400, 400):  # Later runs add to the first, and the last adds nothing.
        with api.record("samples"):
            for at in range(start, start + 400):
                session.run(None, {"x": ZEROS + at, "first": np.array(at % 100 == 0)})
    calls = [steps[-1] for steps in read_recording(Path("samples"))[0].samples.values()]
    times = [call["x"][0, 0] for call in calls]
    assert len(set(times)) == 40 and np.histogram(times, 4, (0, 800))[0].min() >= 5
    assert sum(bool(call["first"]) for call in calls) >= 4
    assert set(Path("samples").rglob("*.npy")) == {f for c in calls for f in c.files.values()}


def test_a_long_stream_is_cut_into_episodes_that_begin_from_a_real_state(stream, monkeypatch):
    monkeypatch.setattr(tracer, "LONGEST_CHAIN", 2)
    state = ZEROS
    with api.record("samples"):
        for x in FRAMES:
            state = plainly(stream, x, state)
    episodes = list(read_recording(Path("samples"))[0].samples.values())
    assert list(map(len, episodes)) == [1, 2, 1] and episodes[2][0]["state"].any()


def test_models_that_differ_only_in_their_data_files_keep_their_own_samples(qpasses):
    text = "g (float[1, 4] x) => (float[1, 64] y) <float[4, 64] w = {...}> { y = MatMul(x, w) }"
    with api.record("samples"):
        for count, name in enumerate(("query", "passage"), 1):
            model = parse_model(text)
            weight = numpy_helper.from_array(np.full((4, 64), count, np.float32), "w")
            model.graph.initializer[0].CopyFrom(weight)
            Path(name).mkdir()
            onnx.save(model, f"{name}/m.onnx", save_as_external_data=True, location="m.onnx_data")
            for x in FRAMES[:count]:
                ort.InferenceSession(f"{name}/m.onnx").run(None, {"x": x})
    for count, name in enumerate(("query", "passage"), 1):
        assert len(resolved(Options(inputs="samples"), f"{name}/m.onnx").inputs) == count


APP = """
import os, sys
print(sys.argv[1:], "numpy" in sys.modules, sys.modules["sitecustomize"].OWN, sys.path[1])
import numpy as np, onnxruntime

class Model(onnxruntime.InferenceSession):
    pass

def run(value):
    Model(open("in.onnx", "rb").read()).run(None, {"x": np.full((1, 4), value, np.float32)})

run(1)
if hasattr(os, "fork"):
    if not os.fork():
        run(2)
        os._exit(0)
    os.wait()
else:
    run(2)
sys.exit(7)
"""


def command(*words, **environment):
    words = [sys.executable, "-m", "qpasses", "record", "samples", "--", sys.executable, *words]
    return subprocess.run(words, capture_output=True, text=True, env=os.environ | environment)


def test_a_program_behaves_as_it_did(qpasses):
    Path("app.py").write_text(APP)
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("OWN = 'own'")
    site = Path("site").resolve()
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    done = command("app.py", "--help", "--", "x", PYTHONPATH=path, PYTHONDONTWRITEBYTECODE="1")
    assert (done.returncode, done.stdout) == (7, f"['--help', '--', 'x'] False own {site}\n")
    assert "2 samples" in done.stderr
    assert sorted(os.listdir()) == ["app.py", "in.onnx", "samples", "site"]  # noqa: PTH208
    assert {path.name for path in Path("samples").iterdir()} == {
        "calls",
        "recording.json",
        "sessions",
    }


@pytest.mark.skipif(os.name == "nt", reason="no signals")
def test_a_program_that_a_signal_ends_and_that_runs_no_model(qpasses):
    done = command("-c", "import os; os.kill(os.getpid(), 9)")
    assert done.returncode == -signal.SIGKILL and "nothing was recorded" in done.stderr


def test_what_is_copied_needs_only_numpy_and_an_old_python():
    for file in Path(recorder.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 8))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
            assert {name.split(".")[0] for name in names} <= {*sys.stdlib_module_names, "numpy"}


def stored_by_version_1(version=1):
    """Write the format by hand, so that a change to the recorder cannot hide a break in it."""
    first = {"id": 1, "session": "d", "arrays": {"x": "a.npy"}, "links": {}}
    link = {"step": 1, "output": "y", "shape": [1, 4]}
    second = {"id": 2, "session": "d", "arrays": {"x": "a.npy"}, "links": {"x": link}}
    for name, contents in {
        "recording": {"version": version},
        "sessions/d": {"digest": "d", "name": "old.onnx", "inputs": ["x"], "outputs": ["y"]},
        "calls/p/k": {"kind": "", "steps": [first, second]},
    }.items():
        Path("samples", name).parent.mkdir(parents=True, exist_ok=True)
        Path("samples", f"{name}.json").write_text(json.dumps(contents))
    np.save("samples/calls/p/a.npy", FRAMES[0])


def test_a_stored_recording_serves_a_model_and_a_newer_or_damaged_one_is_refused(qpasses):
    stored_by_version_1()
    assert api.compare("in.onnx", "in.onnx", inputs="samples").report["samples"] == 1
    code, _, err = qpasses("optimize", saved("other.onnx", STREAM), "o.onnx", "--inputs", "samples")
    assert code == 2 and "has no samples for other.onnx; it recorded old.onnx" in err
    Path("samples/calls/p/a.npy").unlink()
    assert "a.npy: this part" in qpasses("verify", "in.onnx", "in.onnx", "--inputs", "samples").err
    stored_by_version_1(version=2)
    assert "version 2" in qpasses("verify", "in.onnx", "in.onnx", "--inputs", "samples").err
    assert "version 2" in qpasses("record", "samples", "--", sys.executable, "-V").err


def test_mistakes(qpasses):
    assert "other files" in qpasses("record", ".", "--", sys.executable, "-V").err
    assert "no program" in qpasses("record", "samples", "--", "app.py").err
    assert "required: COMMAND" in qpasses("record", "samples", "--").err


def test_help_needs_no_onnxruntime_and_gives_defaults(qpasses, monkeypatch, capsys):
    monkeypatch.setattr("qpasses.commands.api.started", None)
    with pytest.raises(SystemExit):
        qpasses("quantize", "--help")
    everyday, rare = " ".join(capsys.readouterr().out.split()).split("rarely needed:")
    assert "(default: onnxruntime)" in everyday and "--opset" in rare
