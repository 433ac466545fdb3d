"""The budget, or the user's own score, holds for graphs together and over time."""

import json
import shlex
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import qpasses
from qpasses.base.options import Options
from qpasses.commands.application import _cuts
from qpasses.commands.folder_plan import plan_for
from qpasses.commands.seq2seq import default_kl, uncertainties
from qpasses.model.folders.folder import Folder
from qpasses.model.stored import read
from qpasses.runtime.client import Runtime
from qpasses.testing import parse_model
from tests.support.command import run_command, saved

WIDTH = 256
LAYER = "g (float[8,256] x) => (float[8,256] y) <float[256,256] w = {...}> { y = MatMul(x, w) }"
# A leaky sum. Its state is mostly exact within one call, and gathers the layer's error over many.
STREAM = """g (float[8,256] x, float[8,256] state) => (float[8,256] next)
  <float[256,256] w = {...}, float leak = {0.98}> {
  new = MatMul(x, w)  kept = Mul(state, leak)  next = Add(kept, new)
}"""
# It gives back the one direction in which the encoder's signal is weak, and its error is not.
DECODER = """g (float[8,256] hidden) => (float[8,8] z) <float[256,8] w = {...}> {
  z = MatMul(hidden, w)
}"""
RANDOM = np.random.default_rng(0)
ROTATION = np.linalg.qr(RANDOM.normal(size=(WIDTH, WIDTH)))[0].astype(np.float32)
FRAMES = RANDOM.normal(size=(48, 8, WIDTH)).astype(np.float32)
quantize = partial(qpasses.quantize, verify=False)


def with_weight(path, text, weight):
    model = parse_model(text)
    (tensor,) = (one for one in model.graph.initializer if one.name == "w")
    tensor.CopyFrom(numpy_helper.from_array(np.ascontiguousarray(weight, np.float32), "w"))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def snr(wanted, got):
    return 10 * np.log10(np.square(wanted).sum() / (np.square(wanted - got).sum() + 1e-30))


def pipeline(folder, frames=FRAMES):
    names = ("encoder_model", "decoder_model_merged")
    encoder, decoder = (ort.InferenceSession(f"{folder}/{name}.onnx") for name in names)
    hidden = (encoder.run(None, {"x": x})[0] for x in frames)
    return np.array([decoder.run(None, {"hidden": one.copy()})[0] for one in hidden])


def stream(path):
    session, states = ort.InferenceSession(path), [np.zeros((8, WIDTH), np.float32)]
    for x in FRAMES:
        states += session.run(None, {"x": x, "state": states[-1]})
    return np.array(states)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """The command, beside a folder `in` with an encoder and two forms of a decoder."""
    monkeypatch.chdir(tmp_path)
    with_weight("in/encoder_model.onnx", LAYER, np.diag([0.01] * 8 + [1] * 248) @ ROTATION)
    with_weight("in/decoder_model_merged.onnx", DECODER, ROTATION.T[:, :8])
    with_weight("in/decoder_model.onnx", DECODER, -ROTATION.T[:, :8])

    def command(name, *words):  # Validation is tested elsewhere, and would take most of the time.
        return run_command(capsys, name, *words, *["--no-verify"] * (name == "quantize"))

    return command


def test_an_error_that_the_next_graph_magnifies_is_kept_within_the_budget(command):
    with qpasses.record("samples"):
        wanted = pipeline("in")
    shutil.copytree("in", "apart")
    name = "encoder_model.onnx"
    _, out, _ = command("quantize", f"in/{name}", f"apart/{name}", "--inputs", "samples")
    assert (
        "Its outputs feed decoder_model_merged.onnx" in out and snr(wanted, pipeline("apart")) < 15
    )
    code, out, err = command("compare", "in", "apart", "--inputs", "samples", "--min-snr", 20)
    assert code == 1 and "decoder_model_merged.onnx: in a replay" in err
    assert out.splitlines()[-1].startswith("Budget: missed")

    saved("in/rare.onnx")
    code, out, _ = command("quantize", "in", "out", "--inputs", "samples", "--report", "r.html")
    assert code == 0 and out.splitlines()[-1].startswith("Budget: met") and "Replay: 24" in out
    assert snr(wanted, pipeline("out")) > 20
    assert "decoder_model.onnx is left out" in out and not Path("out/decoder_model.onnx").exists()
    assert Path("out/rare.onnx").read_bytes() == Path("in/rare.onnx").read_bytes()
    assert command("compare", "in", "out", "--inputs", "samples", "--min-snr", 20).code == 0
    options = Options(inputs=["samples"])
    assert not plan_for("quantize", Folder.read("in"), options, in_place=True).left_out


def test_compare_sees_an_error_that_gathers_over_a_stream(command):
    with_weight("stream.onnx", STREAM, ROTATION)
    with_weight("leakier.onnx", STREAM.replace("0.98", "0.96"), ROTATION)
    with qpasses.record("samples"):
        wanted = stream("stream.onnx")
    report = qpasses.compare("stream.onnx", "leakier.onnx", inputs="samples").report
    (replayed,) = report["replay"]["outputs"]["stream.onnx"]
    assert report["outputs"][0]["snr_db"] > 30
    assert replayed["snr_db"] == pytest.approx(snr(wanted, stream("leakier.onnx")), abs=0.01)
    with pytest.raises(qpasses.MismatchError, match="in a replay"):
        qpasses.compare("stream.onnx", "leakier.onnx", inputs="samples", min_snr=20)


def test_quantize_holds_the_budget_over_a_stream(command):
    with_weight("stream.onnx", STREAM, ROTATION)
    with qpasses.record("samples"):
        wanted = stream("stream.onnx")
    for min_snr, is_quantized in ((25, True), (48, False)):  # One call alone has over 50 dB.
        result = quantize("stream.onnx", inputs="samples", min_snr=min_snr)
        result.save("out.onnx")
        assert snr(wanted, stream("out.onnx")) > min_snr
        assert bool(result.report["layers"]) == is_quantized


@pytest.mark.parametrize(("chance", "kl"), [(0.9, 0.0025), (0.75, 0.001), (0.9999, 0.005)])
def test_the_surer_an_encoder_decoder_is_of_its_tokens_the_more_kl_it_may_have(command, chance, kl):
    shape = "float[1, 1, 1001]"
    text = f"g ({shape} encoder_states) => ({shape} logits) {{ logits = Log(encoder_states) }}"
    chances = np.array([[[chance, *[(1 - chance) / 1000] * 1000]]], np.float32)
    model, options = read(parse_model(text)), Options(inputs=[chances])
    with Runtime() as runtime:
        assert default_kl(uncertainties(options, model, runtime)) == kl
        assert uncertainties(replace(options, min_snr=9), model, runtime) == []


def test_the_graph_at_fault_makes_room_before_the_others_lose_their_plans():
    assert _cuts({"encoder": 3, "first": 0.1, "next": 0.4}, 3.5) == pytest.approx({"encoder": 0.1})
    assert _cuts({"encoder": 2, "next": 1}, 3) == pytest.approx({"encoder": 0.2, "next": 0.4})


def test_a_graph_that_may_be_used_and_has_no_samples_is_an_error(command):
    np.savez("frames.npz", x=FRAMES)
    code, _, err = command("quantize", "in", "out", "--inputs", "frames.npz")
    assert code == 2 and "decoder_model.onnx would stay float" in err
    with qpasses.record("samples"):
        pipeline("in")
        ort.InferenceSession("in/decoder_model.onnx")
    code, _, err = command("quantize", "in", "out", "--inputs", "samples")
    assert code == 2 and "loaded it but never ran it" in err and not Path("out").exists()


@pytest.mark.parametrize(("max_drop", "is_quantized"), [(0.1, True), (1e-4, False)])
def test_the_score_decides(command, max_drop, is_quantized):
    paths = []

    def evaluate(path):
        paths.append(path)
        got = ort.InferenceSession(path).run(None, {"x": FRAMES[0]})[0]
        return -np.abs(got - FRAMES[0] @ ROTATION).mean()

    model = onnx.load(with_weight("layer.onnx", LAYER, ROTATION))
    result = quantize(model, inputs=FRAMES, evaluate=evaluate, max_drop=max_drop)
    assert len(paths) == len(result.report["evaluation"]["trials"]) + 1 <= 5
    result.save("out.onnx")
    assert result.report["evaluation"]["result"] == evaluate("out.onnx") > -max_drop
    assert bool(result.report["layers"]) == is_quantized


def test_a_command_scores_a_whole_folder_and_meets_no_shell(command):
    source = "a b; $(touch x) '{}"
    with_weight(f"{source}/model.onnx", LAYER, ROTATION)
    Path(source, "score").write_text("loading\n0.5\n")
    np.save("frames.npy", FRAMES)
    script = "import sys; print(open(sys.argv[1]).read())"
    flags = ["--evaluate", shlex.join([sys.executable, "-c", script, "{}/score"]), "--max-drop", 0]
    code, out, _ = command(
        "quantize", source, "out", "--inputs", "frames.npy", *flags, "--report", "r.html"
    )
    assert code == 0 and "Score: 0.5 against the original's 0.5" in out
    assert out.count("Budget:") == out.count("Budget: met; it asks for a score") == 1


@pytest.mark.parametrize(
    ("evaluate", "error", "message"),
    [
        ("score.py", qpasses.UsageError, "needs a {}"),
        ("no-such-program {}", qpasses.UsageError, "cannot run no-such-program"),
        (shlex.join([sys.executable, "-c", "1/0", "{}"]), qpasses.UsageError, "ZeroDivisionError"),
        (lambda _: "fine", qpasses.UsageError, "must end with a score, and gave 'fine'"),
        (lambda _: np.nan, qpasses.UsageError, "gives nan for the original"),
        (lambda path: path == "layer.onnx" or np.nan, qpasses.MismatchError, "from 1 to nan"),
    ],
)
def test_a_bad_score(command, evaluate, error, message):
    with_weight("layer.onnx", LAYER, ROTATION)
    with pytest.raises(error, match=message):
        quantize("layer.onnx", inputs=FRAMES, evaluate=evaluate, max_drop=0.1)


def test_transformers_js_loads_the_result_by_default_and_a_pointer_is_carried_over(command):
    with_weight("js/onnx/model.onnx", LAYER, ROTATION)
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
    Path("js/onnx/model_quantized.onnx").write_text(pointer)
    Path("js/config.json").write_text('{"transformers.js_config": {"dtype": "q4"}}')
    np.save("frames.npy", FRAMES)
    code, out, _ = command("quantize", "js", "out", "--inputs", "frames.npy")
    assert code == 0 and "Git LFS pointer" in out
    assert Path("out/onnx/model_quantized.onnx").read_text() == pointer
    assert json.loads(Path("out/config.json").read_text())["transformers.js_config"] == {
        "dtype": "q4",
        "device_config": {"cpu": {"dtype": "fp32"}, "wasm": {"dtype": "fp32"}},
    }
    Path("js/onnx/model.onnx").unlink()
    assert "git lfs pull" in command("optimize", "js", "other").err
