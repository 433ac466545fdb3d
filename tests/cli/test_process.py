"""The real process: signals, a full disk, the terminal, and what it imports."""

import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from tests.support.weights import contents, holds, save

resource = pytest.importorskip("resource", reason="signals and terminals as POSIX has them")

SLOW_PASS = """
import time
from qpasses.rewrite import EXACT, graph_pass

@graph_pass(numerics=EXACT)
def dawdle(editor):
    "Take a while."
    print("started", flush=True)
    time.sleep({seconds})
"""


def start(*words, **keywords):
    command = [sys.executable, "-m", "qpasses", "optimize", *map(str, words)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, start_new_session=True, **streams | keywords)


def slowed(tmp_path, seconds):
    (tmp_path / "slow.py").write_text(SLOW_PASS.format(seconds=seconds))
    return "--rules", tmp_path / "slow.py", "--only", "dawdle"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_leaves_the_model_and_nothing_else(tmp_path, name):
    model = save(tmp_path / "models" / "m.onnx", data="m.onnx.data")
    before = contents(model.parent)
    number = signal.Signals[name]
    # A background job inherits SIGINT as ignored, and the command would respect that.
    heeded = partial(signal.signal, number, signal.SIG_DFL)
    process = start(model, model, *slowed(tmp_path, 60), preexec_fn=heeded)
    assert process.stdout.readline() == "started\n"
    process.send_signal(number)
    assert process.communicate() == ("", "") and process.returncode == -number
    assert contents(model.parent) == before
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


@pytest.mark.parametrize("data", [None, "m.onnx.data"])
def test_a_full_disk_leaves_the_model(tmp_path, data):
    model = save(tmp_path / "m.onnx", data=data)
    before = contents(tmp_path)
    process = start(
        model,
        model,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert process.communicate()[1] == f"qpasses: {model}: file too large\n"
    assert process.returncode == 6 and contents(tmp_path) == before


def test_a_closed_pipe_is_no_failure(tmp_path):
    process = start(save(tmp_path / "in.onnx"), tmp_path / "out.onnx", "--no-verify")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 0) and holds(tmp_path / "out.onnx", 0)


def test_progress_shows_on_a_terminal_and_not_in_a_log(tmp_path):
    model, (screen, terminal) = save(tmp_path / "in.onnx"), os.openpty()
    words = model, tmp_path / "out.onnx", "--no-verify", *slowed(tmp_path, 1.5)
    logged, shown = (
        start(*words),
        start(*words, stderr=terminal, env=os.environ | {"TERM": "vt100"}),
    )
    assert (logged.communicate()[1], logged.wait(), shown.wait()) == ("", 0, 0)
    os.set_blocking(screen, False)
    *lines, last, _ = os.read(screen, 10_000).decode().split("\r")
    assert any("rewriting" in line for line in lines) and last.isspace()


def test_a_signal_while_onnx_sets_up_its_native_module(tmp_path):
    script = """if True:
        import itertools, signal, sys
        from qpasses.cli.main import run
        calls = itertools.count()

        def signal_at_the_eighth_call(frame, event, _):
            if event != "call" or frame.f_back.f_code.co_name != "_call_with_frames_removed":
                return
            loader = frame.f_back.f_back.f_locals.get("self")
            if "onnx_cpp2py" in getattr(loader, "name", "") and next(calls) == 8:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGTERM)

        sys.setprofile(signal_at_the_eighth_call)
        run()
    """
    model = save(tmp_path / "m.onnx")
    done = subprocess.run([sys.executable, "-c", script, "optimize", model, model], check=False)
    assert done.returncode == -signal.SIGTERM
