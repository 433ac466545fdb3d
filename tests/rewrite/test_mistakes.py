"""A mistake in a rules file is reported with its file and line."""

import importlib
import pkgutil
from pathlib import Path
from types import ModuleType

import pytest

import qpasses_rules
from qpasses.rewrite import EXACT, any_of, rule, steps_in
from qpasses.rewrite.library import Library
from qpasses_rules.simplify import no_ops
from tests.support.command import run_command, saved

HEAD = "from qpasses.rewrite import *\n"
RULE = "@rule(lambda op, x: {}, numerics=EXACT)\ndef mine({}):\n    {}\n"


@pytest.fixture
def optimize(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, *flags):
        Path("mine.py").write_text(HEAD + source)
        words = saved("in.onnx"), "out.onnx", "--rules", "mine.py", "--no-verify", *flags
        return run_command(capsys, "optimize", *words)

    return run


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (("op.Relu(x)", "b, y", "return y"), ":2: rule mine: 'y' is not in its pattern"),
        (("op.Relu(x)", "b, y: Const | None", "return y"), ":2: rule mine: 'y' is not in its"),
        (("op.Relu(x)", "x", "return x"), ":2: rule mine: its first parameter is the builder"),
        (("op.Max(x, 0)", "b, x", "return x"), ":2: rule mine: a literal in a pattern"),
        (("None", "b, x", "return x"), ":2: rule mine: a pattern must return"),
        (("optional(op.Neg(x))", "b, x", "return x"), ":2: rule mine: a pattern must end in an"),
        (("op.Relu(x)", "b, x", "b.Abs(x)"), ":2: rule mine returned nothing at node 'clamp'"),
        (("op.Relu(x)", "b, x", "return 1 / 0"), ":4: rule mine failed at node 'clamp'"),
    ],
)
def test_a_mistake_is_named(optimize, parts, message):
    code, _, err = optimize(RULE.format(*parts))
    assert code == 2 and err.startswith(f"qpasses: mine.py{message}")


def test_why_runs_a_rules_file_once(optimize):
    source = "print('loaded')\n" + RULE.format("op.Relu(x)", "b, x", "require(False, 'no wish')")
    code, out, err = optimize(source, "--why", "mine")
    assert (code, out.count("loaded")) == (0, 1) and "no wish" in err


def test_steps_in_takes_none_that_was_merely_imported():
    module = ModuleType("mine")
    module.borrowed = no_ops.drop_identity
    module.own = rule(any_of("Neg"), numerics=EXACT)(lambda b, x: x)
    assert steps_in(module) == (module.own,)


def test_every_built_in_rule_is_in_the_library():
    found = pkgutil.walk_packages(qpasses_rules.__path__, "qpasses_rules.")
    defined = steps_in(*(importlib.import_module(module.name) for module in found))
    listed = Library.installed().steps
    assert len(defined) > 100 and [step.name for step in defined if step.name not in listed] == []
