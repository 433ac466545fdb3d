"""No run loses a file, and its exit code tells the truth whoever is listening."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import qpasses
from qpasses.model.staging import Staging
from qpasses.model.stored import read
from qpasses.runtime.client import RunFailure, Runtime
from qpasses.runtime.program import Program
from qpasses.testing import parse_model
from tests.support.command import WITH_A_NO_OP, run_command, saved

PLUG_IN = "g (float[4] x) => (float[4] y) { same = Identity(x) y = acme.Thing(same) }"


def with_data(path, weight, location=None):
    model = parse_model("g (float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weight), "w"))
    onnx.save(model, path, save_as_external_data=True, location=location or f"{path.name}.data")
    return path


def weight_of(path):
    return onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])


def command(*words, **settings):
    return subprocess.Popen([sys.executable, "-m", "qpasses", *map(str, words)], **settings)


def test_a_run_keeps_its_own_weights_though_another_wrote_there_meanwhile(tmp_path):
    first, second = (read(with_data(tmp_path / f"{k}.onnx", k * np.eye(64))) for k in (1, 2))
    out = tmp_path / "out.onnx"

    def staged(model):
        staging = Staging(out, model)
        staging.write(model)
        return staging

    staged(first).commit()
    slow = staged(first)
    staged(second).commit()
    slow.commit()
    assert np.array_equal(weight_of(out), np.eye(64))


@pytest.mark.parametrize("victim", ["m.onnx.data", "sample.npz", "hard-link"])
def test_a_report_overwrites_nothing_that_is_read(victim, tmp_path, capsys):
    model, sample = with_data(tmp_path / "m.onnx", np.eye(64)), tmp_path / "sample.npz"
    np.savez(sample, x=np.ones((2, 64), np.float32))
    (tmp_path / "hard-link").hardlink_to(sample)
    before = (tmp_path / victim).read_bytes()
    flags = "--inputs", sample, "--report", tmp_path / victim
    assert run_command(capsys, "optimize", model, tmp_path / "out.onnx", *flags).code == 2
    assert (tmp_path / victim).read_bytes() == before


def test_out_is_not_a_sample_and_its_data_is_not_the_report(tmp_path, capsys):
    model, sample = with_data(tmp_path / "m.onnx", np.eye(64)), tmp_path / "sample.npz"
    np.savez(sample, x=np.ones((2, 64), np.float32))
    assert run_command(capsys, "optimize", model, sample, "--inputs", sample).code == 2
    out = tmp_path / "out.onnx"
    assert run_command(capsys, "optimize", model, out, "--report", f"{out}.data").code == 0
    assert np.array_equal(weight_of(out), np.eye(64))


def test_data_is_named_as_optimum_names_it(tmp_path, capsys):
    model = with_data(tmp_path / "m.onnx", np.eye(64), "m.onnx_data")
    run_command(capsys, "optimize", model, tmp_path / "out.onnx")
    qpasses.optimize(model).save(tmp_path / "saved.onnx")
    assert {path.name for path in tmp_path.glob("*data")} == {
        f"{name}.onnx_data" for name in ("m", "out", "saved")
    }


def test_tensors_that_share_their_bytes_are_written_once(tmp_path, capsys):
    path = with_data(tmp_path / "m.onnx", np.eye(64))
    model = onnx.load(path, load_external_data=False)
    tied = model.graph.initializer.add()
    tied.CopyFrom(model.graph.initializer[0])
    tied.name, tied.dims[:] = "tied", [1, 64, 64]
    model.graph.node.append(onnx.helper.make_node("MatMul", ["x", "tied"], ["z"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("z", 1, None))
    path.write_bytes(model.SerializeToString())
    assert run_command(capsys, "optimize", path, tmp_path / "out.onnx").code == 0
    assert (tmp_path / "out.onnx.data").stat().st_size == 64 * 64 * 4


def test_a_name_that_ends_in_a_slash_is_no_file(tmp_path, capsys):
    finished = run_command(capsys, "optimize", saved(tmp_path / "m.onnx"), f"{tmp_path}/new/")
    assert (finished.code, (tmp_path / "new").exists()) == (6, False)


def test_a_closed_pipe_changes_no_outcome(tmp_path):
    model, out = saved(tmp_path / "m.onnx"), tmp_path / "out.onnx"
    other = saved(tmp_path / "o.onnx", "g (float[batch,4] x) => (float[batch,4] y) { y = Neg(x) }")
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"stdout": writer, "stderr": writer, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    assert command("verify", model, other, **streams).wait() == 1
    assert command("optimize", model, out, "--trace", **streams).wait() == 0
    assert out.exists()


def test_names_beyond_the_locale(tmp_path):
    model = with_data(tmp_path / "модель.onnx", np.eye(64), "веса.bin")
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert command("optimize", model, tmp_path / "out.onnx", env=os.environ | plain).wait() == 0
    assert np.array_equal(weight_of(tmp_path / "out.onnx"), np.eye(64))
    assert command("inspect", model, env=os.environ | {"PYTHONIOENCODING": "cp1252"}).wait() == 0


def test_a_check_that_cannot_be_made_is_not_passed():
    with pytest.raises(qpasses.UnverifiedError, match="--min-snr"):
        qpasses.optimize(parse_model(PLUG_IN), min_snr=20)


def test_the_child_has_telemetry_off(monkeypatch, tmp_path):
    seen = tmp_path / "seen"
    probe = f"import os; open({str(seen)!r}, 'w').write(os.environ['ORT_DISABLE_TELEMETRY'])"
    (tmp_path / "onnxruntime.py").write_text(probe)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    with Runtime() as runtime, pytest.raises(RunFailure):
        runtime.run(Program.of(parse_model(WITH_A_NO_OP)), [])
    assert seen.read_text() == "1"
