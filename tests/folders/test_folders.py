"""A folder in, a folder out."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import qpasses
from qpasses.base.options import Options
from qpasses.commands.folder_plan import plan_for
from qpasses.model.folders.folder import Folder
from qpasses.model.tensors import refer
from qpasses.testing import parse_model
from tests.support.command import operators, run_command, saved

LAYERS = """g (float[batch, 64] x) => (float[batch, 64] y)
  <float[64,64] u = {...}, float[64,64] v = {...}> {
  a = MatMul(x, u)  same = Identity(a)  b = Relu(same)  y = MatMul(b, v)
}"""
DECODER = "g (float[n, 4] state) => (float[n, 4] y) { same = Identity(state)  y = Neg(same) }"
QUANTIZED = """g (float[batch, 64] x) => (float[batch, 64] y) <float s = {0.1}> {
  q = QuantizeLinear(x, s)  y = DequantizeLinear(q, s)
}"""
X = {"x": np.random.default_rng(0).normal(size=(1, 64)).astype(np.float32)}


def with_data(path, *locations):
    """Save the two layers with their weights in these files."""
    model = parse_model(LAYERS)
    for tensor, location in zip(model.graph.initializer, locations, strict=True):
        data = onnx.numpy_helper.to_array(tensor).tobytes()
        with path.with_name(location).open("ab") as file:
            refer(tensor, location, file.tell(), len(data))
            file.write(data)
    path.write_bytes(model.SerializeToString())


def contents(folder):
    found = Path(folder).rglob("*")
    return {
        str(path.relative_to(folder)): path.is_file() and hash(path.read_bytes()) for path in found
    }


def computed(path):
    return onnxruntime.InferenceSession(path).run(None, X)[0]


@pytest.fixture
def optimize(capsys, tmp_path, monkeypatch):
    """The command, beside a folder `in` as sentence-transformers and transformers.js lay it out."""
    monkeypatch.chdir(tmp_path)
    for folder in ("in/onnx", "in/2_Normalize", "in/.git"):
        Path(folder).mkdir(parents=True)
    with_data(Path("in/onnx/model.onnx"), "model.onnx_data", "model.onnx_data")
    saved("in/onnx/decoder.onnx", DECODER)
    Path("in/config.json").write_text('{"model_type":   "bert"}')
    Path("in/tokenizer.json").write_text("{}")
    return partial(run_command, capsys, "optimize")


def test_each_graph_is_rewritten_and_the_rest_carried_over(optimize):
    before = contents("in")
    code, out, _ = optimize("in", "out", "--report", "report.json", "--report", "report.html")
    assert code == 0 and "onnx/decoder.onnx" in out and "onnx/model.onnx" in out
    after = contents("out")
    assert contents("in") == before and after.keys() == before.keys() - {".git"}
    assert after["config.json"] == before["config.json"]
    assert operators("out/onnx/decoder.onnx") == ["Neg"]
    assert np.array_equal(computed("out/onnx/model.onnx"), computed("in/onnx/model.onnx"))
    report = json.loads(Path("report.json").read_text())
    assert report["validation"]["status"] == "exact"
    assert report["graphs"]["onnx/model.onnx"]["rules"] == {"drop_identity": 1}


def test_python_gives_the_same_folder_after_the_input_is_gone(optimize):
    optimize("in", "out")
    result = qpasses.optimize("in")
    shutil.rmtree("in")
    result.save("saved")
    assert contents("saved") == contents("out")
    with pytest.raises(qpasses.UsageError, match="several graphs"):
        result.to_proto()


def test_in_place_and_into_a_subfolder(optimize):
    names = contents("in").keys()
    assert optimize("in", "in").code == 0
    assert contents("in").keys() == names and operators("in/onnx/decoder.onnx") == ["Neg"]
    for _ in range(2):
        assert optimize("in", "in/fast").code == 0
        assert contents("in/fast").keys() == names - {".git"}


def test_an_old_out_keeps_its_other_files_and_loses_the_replaced_data(optimize):
    Path("out/onnx").mkdir(parents=True)
    Path("out/notes.txt").write_text("mine")
    with_data(Path("out/onnx/model.onnx"), "old.bin", "shared.bin")
    with_data(Path("out/onnx/other.onnx"), "shared.bin", "shared.bin")
    assert optimize("in", "out").code == 0
    assert contents("out").keys() - contents("in").keys() == {
        "notes.txt", "onnx/other.onnx", "onnx/shared.bin",
    }  # fmt: skip


def test_the_data_of_another_model_in_out_is_not_replaced(optimize):
    Path("out/onnx").mkdir(parents=True)
    Path("out/onnx/model.onnx_data").write_bytes(b"its own")
    with_data(Path("out/onnx/other.onnx"), "model.onnx_data", "model.onnx_data")
    before = contents("out")
    code, _, err = optimize("in", "out")
    assert (code, contents("out")) == (6, before) and "another model's data" in err


def test_one_graph_that_fails_leaves_nothing(optimize):
    unknown = parse_model("g (float[4] x) => (float[4] y) { y = com.microsoft.Unheard(x) }")
    onnx.save(unknown, "in/onnx/z.onnx")
    before = contents(".")
    for output in ("out", "in"):
        code, _, err = optimize("in", output, "--target", "standard")
        assert (code, contents(".")) == (4, before) and "z.onnx" in err


@pytest.mark.parametrize("failing", range(5))
def test_a_failure_while_files_move_is_undone(optimize, monkeypatch, failing):
    result, rename, calls = qpasses.optimize("in", verify=False), Path.rename, iter(range(99))
    Path("out").mkdir()
    Path("out/config.json").write_text("old")
    before = contents("out")

    def unreliable(path, target):
        if next(calls) == failing:
            raise OSError(5, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", unreliable)
    with pytest.raises(qpasses.OutputError, match="input/output error"):
        result.save("out")
    assert contents("out") == before


@pytest.mark.parametrize(
    ("flags", "files"),
    [
        ([], {"model.onnx": 2, "decoder.onnx": 0}),
        (["--no-external-data"], {"model.onnx": 0, "decoder.onnx": 0}),
    ],
)
def test_transformers_js_finds_as_many_chunks_as_the_config_says(optimize, flags, files):
    Path("in/onnx/model.onnx_data").unlink()
    with_data(Path("in/onnx/model.onnx"), "model.onnx_data", "model.onnx_data_1")
    section = {"dtype": "fp32", "use_external_data_format": {"model.onnx": 2}}
    Path("in/config.json").write_text(json.dumps({"transformers.js_config": section}))
    assert optimize("in", "out", *flags).code == 0
    section = json.loads(Path("out/config.json").read_text())["transformers.js_config"]
    assert section["dtype"] == "fp32"
    assert {name: section["use_external_data_format"].get(name, 0) for name in files} == files
    chunks = ["model.onnx_data", "model.onnx_data_1"][: files["model.onnx"]]
    assert contents("out/onnx").keys() == {*files, *chunks}
    assert np.array_equal(computed("out/onnx/model.onnx"), computed("in/onnx/model.onnx"))


def test_new_external_data_gets_the_name_that_transformers_js_fetches(optimize):
    saved("in/onnx/whole.onnx", LAYERS)
    assert optimize("in", "out", "--external-data").code == 0
    counts = json.loads(Path("out/config.json").read_text())["transformers.js_config"]
    assert counts["use_external_data_format"]["whole.onnx"] == 1
    assert [path.name for path in Path("out/onnx").glob("whole.onnx?*")] == ["whole.onnx_data"]
    assert np.array_equal(computed("out/onnx/whole.onnx"), computed("in/onnx/whole.onnx"))


def test_a_hugging_face_cache_becomes_plain_files_and_other_links_stay(optimize):
    Path("blobs").mkdir()
    for number, path in enumerate(sorted(filter(Path.is_file, Path("in").rglob("*")))):
        path.symlink_to(path.rename(f"blobs/{number}").resolve())
    Path("elsewhere.txt").write_text("not the model's")
    Path("in/link.txt").symlink_to("../elsewhere.txt")
    blobs = contents("blobs")
    assert optimize("in", "out").code == optimize("in", "in").code == 0
    assert [path.name for path in Path("out").rglob("*") if path.is_symlink()] == ["link.txt"]
    assert Path("out/link.txt").read_text() == "not the model's" and contents("blobs") == blobs


def test_a_flag_reaches_the_graphs_that_have_its_name(optimize):
    assert optimize("in", "out", "--dim", "batch=3", "--input-shape", "state=2,4").code == 0
    graphs = (onnx.load(f"out/onnx/{name}.onnx").graph for name in ("model", "decoder"))
    assert [graph.input[0].type.tensor_type.shape.dim[0].dim_value for graph in graphs] == [3, 2]


def test_quantize_takes_the_float_graphs_that_the_samples_fit(optimize):
    saved("in/onnx/model_int8.onnx", QUANTIZED)
    plan = plan_for("quantize", Folder.read("in"), Options(inputs=[X]))
    assert [graph.name for graph in plan.graphs] == ["model.onnx"]
    assert "no weights" in plan.remarks[0] and "quantized or float16" in plan.remarks[1]

    for name, sample in {"model": X, "decoder": {"state": np.ones((1, 4), np.float32)}}.items():
        Path("samples", name).mkdir(parents=True)
        np.savez(Path("samples", name, "0.npz"), **sample)
    plan = plan_for("quantize", Folder.read("in"), Options(inputs=["samples"]))
    assert {graph.stem: own.inputs for graph, own in plan.graphs.items()} == {
        name: [Path("samples", name)] for name in ("model", "decoder")
    }


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("in out.onnx", 6, "needs a folder to go to"),
        ("in/2_Normalize out", 3, "holds no .onnx file"),
        ("in out --dim bach=1", 2, "did you mean batch"),
        ("in out --inputs other.npz", 2, "the samples fit no graph"),
        ("in out --report in/config.json", 2, "would overwrite"),
    ],
)
def test_mistakes(optimize, words, code, message):
    np.savez("other.npz", pixels=np.ones(3))
    before = contents(".")
    finished = optimize(*words.split())
    assert (finished.code, contents(".")) == (code, before) and message in finished.err


def test_a_genai_config_that_points_into_the_data_is_refused(optimize):
    shared = [{"name": "u", "data_file": "model.onnx_data", "offset": 0}]
    Path("in/genai_config.json").write_text(json.dumps({"shared_initializers": shared}))
    code, _, err = optimize("in", "out")
    assert code == 3 and "shared_initializers" in err


def test_last_token_leaves_the_encoder_whole(optimize):
    text = "g (float[b, n, 4] x) => (float[b, n, 4] NAME) { NAME = Relu(x) }"
    for name in ("states", "logits"):
        saved(f"in/onnx/{name}.onnx", text.replace("NAME", name))
    assert optimize("in", "out", "--last-token").code == 0
    outputs = (onnx.load(f"out/onnx/{name}.onnx").graph.output[0] for name in ("states", "logits"))
    assert [output.type.tensor_type.shape.dim[1].dim_value for output in outputs] == [0, 1]


def test_quantize_writes_a_whole_folder(optimize, capsys):
    Path("samples").mkdir()
    for number, x in enumerate(np.random.default_rng(0).normal(size=(16, 8, 64))):
        np.savez(f"samples/{number}.npz", x=x)
    code, out, _ = run_command(capsys, "quantize", "in", "out", "--inputs", "samples")
    before, after = contents("in"), contents("out")
    assert code == 0 and "onnx/decoder.onnx is copied as it is" in out
    assert after.keys() == before.keys() - {".git"}
    assert after["onnx/decoder.onnx"] == before["onnx/decoder.onnx"]
    assert "Identity" not in operators("out/onnx/model.onnx")
