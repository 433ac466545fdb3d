"""Any build of onnxruntime will do, and the lack of one is explained."""

from importlib.machinery import ModuleSpec

import onnxruntime
import pytest

from qpasses.runtime import installed
from tests.support.command import run_command, saved


def test_the_version_is_that_of_the_module():
    assert installed.onnxruntime_version() == tuple(
        map(int, onnxruntime.__version__.split(".")[:2])
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [(None, "pip install 'onnxruntime>=1.24'"), ('__version__ = "1.19.2"', "1.19 is too old")],
)
def test_the_command_says_what_to_install(source, message, capsys, tmp_path, monkeypatch):
    (origin := tmp_path / "__init__.py").write_text(source or "")
    spec = source and ModuleSpec("onnxruntime", None, origin=str(origin))
    monkeypatch.setattr(installed, "find_spec", lambda name: spec)
    installed.onnxruntime_version.cache_clear()
    code, _, err = run_command(capsys, "optimize", saved(tmp_path / "a.onnx"), tmp_path / "b.onnx")
    assert code == 5 and message in err
