import json
from pathlib import Path

import pytest

from tests.support.command import operators


def configure(text, name="pyproject.toml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(f"[tool.qpasses]\n{text}", encoding="utf-8")


def test_the_working_folders_pyproject_is_read(optimize):
    configure('disable = ["drop_identity"]\nverify = false\nquiet = true')
    assert optimize() == (0, "", "")
    assert operators("out.onnx") == ["Identity", "Relu"]


def test_a_flag_wins_over_the_file(optimize):
    configure('target = "arithmetic"')
    assert "target generic" in optimize("--target", "generic").out


def test_paths_are_relative_to_the_file(optimize):
    configure('target = "arithmetic"\nreport = "report.json"', "settings/q.toml")
    optimize("--config", "settings/q.toml")
    assert json.loads(Path("settings/report.json").read_text())["target"] == "arithmetic"


def test_a_file_saved_on_windows_is_read(optimize):
    Path("pyproject.toml").write_bytes(b'\xef\xbb\xbf[tool.qpasses]\r\ntarget = "arithmetic"\r\n')
    assert "target arithmetic" in optimize().out


def test_a_file_that_was_not_named_cannot_run_code(optimize):
    Path("mine.py").write_text("open('ran', 'w')")
    configure('rules = ["mine.py"]')
    assert optimize().code == 2
    assert not Path("ran").exists()
    assert optimize("--config", "pyproject.toml").code == 0
    assert Path("ran").exists()


@pytest.mark.parametrize(
    ("text", "cause"), [("speed = 3", "--speed"), ('opset = "new"', "--opset"), ("= 3", "line 2")]
)
def test_mistakes_name_the_file(optimize, text, cause):
    configure(text)
    code, _, err = optimize()
    assert code == 2
    assert "pyproject.toml" in err
    assert cause in err
