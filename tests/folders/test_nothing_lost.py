"""Whatever links, nesting and shared data a folder has, what could be read before still can."""

import os
import random
from pathlib import Path

import numpy as np
import onnx
import pytest

import qpasses
from qpasses.model.stored import read
from tests.folders.test_folders import computed, with_data

FOLDERS = ("in", "in/onnx", "out", "out/onnx", "else")
TEXTS = ("config.json", "vocab.txt")


def grow(rng):
    """Scatter graphs, data, texts and links over the folders."""
    for folder in map(Path, FOLDERS):
        folder.mkdir()
        for name in ("model.onnx", "step.onnx", "text.txtpb"):
            if rng.random() < 0.4 or (folder.name, name) == ("in", "model.onnx"):
                with_data(folder / name, *rng.choices(["shared.bin", f"{name}.data"], k=2))
                if name == "text.txtpb":
                    binary = onnx.load(folder / name, "protobuf", load_external_data=False)
                    onnx.save(binary, folder / name)
        for name in TEXTS:
            if rng.random() < 0.4:
                (folder / name).write_text(f"{folder}/{name}")
    for _ in range(rng.randrange(6)):
        target = rng.choice(sorted(Path().rglob("*")))
        link = Path(rng.choice(FOLDERS), rng.choice([target.name, "vocab.txt"]))
        if not os.path.lexists(link) and (link.suffix == target.suffix or link.name in TEXTS):
            link.symlink_to(rng.choice([target.absolute(), os.path.relpath(target, link.parent)]))


def readable():
    """Give each model's weights and each text, by name. Data counts through its models."""
    found = {}
    for path in Path().rglob("*"):
        if path.suffix in (".onnx", ".txtpb"):
            try:
                weights = read(path).skeleton().weights
            except qpasses.InvalidModelError:
                continue
            found[path] = sorted(weight.data.tobytes() for weight in weights)
        elif path.is_file() and path.resolve().name in TEXTS:
            found[path] = path.read_text()
    return found


@pytest.mark.parametrize("seed", range(60))
def test_what_was_readable_still_is(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    grow(rng := random.Random(seed))
    output = rng.choice(["in", "in/onnx", "out", "in/new", "."])
    before, ends = readable(), {path: Path(os.path.realpath(path)) for path in Path().rglob("*")}
    try:
        qpasses.optimize("in", verify=False).save(output)
    except qpasses.QpassesError:
        assert readable() == before
        return
    after = readable()
    for path, content in before.items():
        is_source = path.parts[0] == "in" and output != "in"
        is_asked = ends[path].is_relative_to(tmp_path / output) or path.is_relative_to(output)
        if is_source or not is_asked:
            assert after[path] == content, path
        elif path.suffix == ".txtpb" or not path.is_symlink():
            assert path in after, path


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in FOLDERS:
        Path(folder).mkdir()
    with_data(Path("in/model.onnx"), "shared.bin", "shared.bin")


def test_a_link_into_the_output_keeps_its_file(here):
    Path("out/vocab.txt").write_text("words")
    Path("in/vocab.txt").symlink_to("../out/vocab.txt")
    qpasses.optimize("in").save("out")
    assert Path("in/vocab.txt").read_text() == Path("out/vocab.txt").read_text() == "words"


def test_an_output_inside_the_input_replaces_no_original(here):
    with_data(Path("in/onnx/model.onnx"), "own.bin", "own.bin")
    with pytest.raises(qpasses.OutputError, match=r"model\.onnx is a part of"):
        qpasses.optimize("in").save("in/onnx")
    for _ in range(2):
        qpasses.optimize("in").save("in/new")


def test_graphs_that_shared_data_still_do(here):
    Path("in/step.onnx").write_bytes(Path("in/model.onnx").read_bytes())
    qpasses.optimize("in").save("out")
    (data,) = read("out/model.onnx").data_files | read("out/step.onnx").data_files
    assert data.stat().st_size == Path("in/shared.bin").stat().st_size
    assert len(list(Path("out").glob("*.*"))) == 3
    np.testing.assert_array_equal(computed("out/step.onnx"), computed("in/step.onnx"))


@pytest.mark.parametrize("shards", [("ab", "cd", "ef"), (None, "cd", None)])
def test_a_snapshot_over_shared_blobs_comes_out_as_files(here, shards):
    snapshot = Path("hub/models--m/snapshots/0")
    snapshot.mkdir(parents=True)
    Path("in/config.json").write_text("{}")
    expected = computed("in/model.onnx")
    for name, shard in zip(("model.onnx", "shared.bin", "config.json"), shards, strict=True):
        blob = Path("hub/models--m/blobs", name.encode().hex()).absolute()
        home = Path("hub/blobs", shard, blob.name).absolute() if shard else blob
        for file in (blob, home):
            file.parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).rename(home)
        if shard:
            blob.symlink_to(home)
        (snapshot / name).symlink_to(blob)
    qpasses.optimize(snapshot).save("out")
    assert not any(path.is_symlink() for path in Path("out").iterdir())
    np.testing.assert_allclose(computed("out/model.onnx"), expected, rtol=1e-5)
