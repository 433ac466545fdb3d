"""OUT is the old model or the new at every moment, and no other model is harmed."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import onnx
import pytest

from qpasses.base.errors import OutputError
from qpasses.model import staging
from qpasses.model.staging import Staging
from qpasses.model.stored import read
from tests.support.weights import contents, holds, save, with_weights


def write(path, seed, source=None, external=True):
    aside = Staging(path, source and read(source), external)
    try:
        aside.write(read(with_weights(seed)))
        aside.commit()
    finally:
        aside.discard()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("data", "asked", "expected"),
    [(None, None, False), ("w.bin", None, True), (None, True, True), ("w.bin", False, False)],
)
def test_data_is_external_if_it_was_or_if_asked(tmp_path, data, asked, expected):
    write(tmp_path / "out.onnx", 1, save(tmp_path / "in" / "m.onnx", data=data), asked)
    assert holds(tmp_path / "out.onnx", 1) and (tmp_path / "out.onnx.data").exists() == expected


def test_data_is_external_when_one_message_cannot_hold_it(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "MAX_MESSAGE_BYTES", 10_000)
    write(tmp_path / "out.onnx", 1, external=False)
    assert names(tmp_path) == ["out.onnx", "out.onnx.data"]


def test_writing_again_gives_the_same_files(tmp_path):
    write(out := tmp_path / "out.onnx", 1)
    first = contents(tmp_path)
    write(out, 2, source=out)
    write(out, 1)
    assert contents(tmp_path) == first
    out.unlink()
    write(out, 1)
    assert contents(tmp_path) == first


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
@pytest.mark.parametrize("data", [None, "out.onnx.data", "weights.bin"])
@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
def test_a_failure_at_each_rename(tmp_path, monkeypatch, failure, data, after):
    rename = Path.replace
    for fatal in range(4):
        out = save(tmp_path / str(fatal) / "out.onnx", 0, data)
        before, count = contents(out.parent), itertools.count()

        def failing(source, target, fatal=fatal, count=count, out=out):
            is_fatal = next(count) == fatal
            if after or not is_fatal:
                rename(source, target)
                assert read(out).skeleton().whole() in (with_weights(0), with_weights(1))
            if is_fatal:
                raise failure

        monkeypatch.setattr(Path, "replace", failing)
        try:
            write(out, 1, source=out)
        except (OutputError, KeyboardInterrupt):
            assert contents(out.parent) == before or holds(out, 1)
        else:
            assert holds(out, 1)
        assert not list(out.parent.glob(".*"))


def test_the_data_of_the_input_is_spared(tmp_path):
    source = save(tmp_path / "in.onnx", 0, "out.onnx.data")
    write(tmp_path / "out.onnx", 1, source)
    write(tmp_path / "out.onnx", 2, source)
    assert holds(source, 0) and holds(tmp_path / "out.onnx", 2)
    assert names(tmp_path) == ["in.onnx", "out.onnx", "out.onnx.1.data", "out.onnx.data"]


@pytest.mark.parametrize("name", ["backup.onnx", "m.onnx.bak", "backup"])
def test_the_data_that_a_copy_shares_is_spared(tmp_path, name):
    model = save(tmp_path / "m.onnx", 0, "m.onnx.data")
    shutil.copy(model, tmp_path / name)
    write(model, 1, source=model)
    assert holds(tmp_path / name, 0) and holds(model, 1)


def test_a_data_file_of_unknown_use_is_spared(tmp_path):
    (tmp_path / "out.onnx.data").write_text("someone's")
    write(tmp_path / "out.onnx", 1)
    assert (tmp_path / "out.onnx.data").read_text() == "someone's"


def test_the_mode_is_that_of_the_old_file_or_of_any_new_one(tmp_path):
    write(out := tmp_path / "out.onnx", 1)
    (tmp_path / "plain").touch()
    assert out.stat().st_mode == (tmp_path / "plain").stat().st_mode
    out.chmod(0o640)
    mode = out.stat().st_mode
    write(out, 2)
    assert out.stat().st_mode == (tmp_path / "out.onnx.data").stat().st_mode == mode


def test_a_link_is_written_through(tmp_path):
    (link := tmp_path / "latest.onnx").symlink_to(save(tmp_path / "versions" / "3.onnx"))
    write(link, 1, external=False)
    assert link.is_symlink() and holds(tmp_path / "versions" / "3.onnx", 1)


def test_a_link_gives_way_when_its_data_would_be_out_of_reach(tmp_path):
    (link := tmp_path / "latest.onnx").symlink_to(save(tmp_path / "versions" / "3.onnx"))
    write(link, 1)
    assert holds(link, 1) and holds(tmp_path / "versions" / "3.onnx", 0)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent/out.onnx", "folder does not exist"),
        ("in.onnx/out.onnx", "folder does not exist"),
        (".", "it is a folder"),
        ("x" * 300, "too long"),
        ("out.ort", ".ort form"),
        ("in.bin", "holds the external data"),
        ("other.bin", "holds the external data"),
    ],
)
def test_a_bad_destination_is_found_before_the_work(tmp_path, name, cause):
    source = read(save(tmp_path / "in.onnx", data="in.bin"))
    save(tmp_path / "other.onnx", data="other.bin")
    before = contents(tmp_path)
    with pytest.raises(OutputError, match=cause):
        Staging(tmp_path / name, source)
    assert contents(tmp_path) == before


@pytest.mark.skipif(os.name != "posix" or os.geteuid() == 0, reason="permissions do not bind root")
@pytest.mark.parametrize("locked", ["out.onnx", "."])
def test_a_read_only_destination_is_found_before_the_work(tmp_path, locked):
    out = save(tmp_path / "out.onnx")
    (tmp_path / locked).chmod(0o500)
    with pytest.raises(OutputError, match=r"read-only|permission denied"):
        Staging(out)


def test_the_text_syntax_is_refused_for_a_model_it_would_change(tmp_path):
    model = with_weights()
    model.graph.initializer.append(
        onnx.helper.make_tensor("z", onnx.TensorProto.COMPLEX64, [1], bytes(8), raw=True)
    )
    with pytest.raises(OutputError, match="text syntax"):
        Staging(tmp_path / "out.onnxtxt").write(read(model))
