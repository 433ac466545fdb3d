from functools import partial

import pytest

from tests.support.command import run_command, saved


@pytest.fixture
def qpasses(capsys, tmp_path, monkeypatch):
    """The command, in a folder that holds in.onnx."""
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "in.onnx")
    return partial(run_command, capsys)


@pytest.fixture
def optimize(qpasses):
    return partial(qpasses, "optimize", "in.onnx", "out.onnx")
