"""Run the manual's examples: each page's `sh` and `python` blocks, in order, in one folder."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from qpasses.cli.main import main
from tools.example_model import SIDE, float_model, write_example, write_samples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """The files that the manual's examples take for granted."""
    folder = tmp_path_factory.mktemp("manual")
    write_example(folder / "model.onnx")
    write_samples(folder / "samples")
    rng = np.random.default_rng(0)
    onnx.save(float_model(rng), folder / "float.onnx")
    np.savez(folder / "sample.npz", image=rng.normal(size=(1, 3, SIDE, SIDE)).astype(np.float32))
    return folder


def commands_in(script):
    lines = script.replace("\\\n", " ").replace("&&", "\n").splitlines()
    words = (shlex.split(line, comments=True) for line in lines)
    return [command[1:] for command in words if command[:1] == ["qpasses"]]


def has_examples(page):
    return any(kind in ("sh", "python") for kind, _, _ in BLOCK.findall(page.read_text("utf-8")))


@pytest.mark.parametrize("page", [*filter(has_examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, example_files, tmp_path, monkeypatch):
    shutil.copytree(example_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {}
    for kind, file, text in BLOCK.findall(page.read_text("utf-8")):
        if file:
            Path(file).write_text(text, encoding="utf-8")
        elif kind == "python":
            exec(compile(text, page.name, "exec"), namespace)
        elif kind == "sh":
            for command in commands_in(text):
                assert main(command) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / (file or page.name)).read_text("utf-8")
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings)]


@pytest.mark.parametrize(
    "command", ["record", "optimize", "quantize", "verify", "compare", "inspect", "rules"]
)
def test_the_reference_has_every_flag(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"--[a-z0-9-]+\b", capsys.readouterr().out)) - {"--help"}
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert flags - set(re.findall(r"--[a-z0-9-]+\b", reference)) == set()
