"""Rules, passes and targets from outside the project."""

import json
from pathlib import Path

import pytest

from tests.support.command import operators, saved

WITH_A_NEGATION = "g (float[8] x) => (float[8] y) { a = Sin(x)  b = Neg(a)  y = Cos(b) }"

OWN_RULE = '''
from qpasses.rewrite import ROUNDING, Target, rule

@rule(lambda op, x: op.Cos(op.Neg(x)), numerics=ROUNDING)
def cosine_is_even(b, x):
    """Drop a Neg before a Cos."""
    return b.Cos(x)
'''

OWN_TARGET = """
NPU = Target("npu", "no Neg", [[cosine_is_even]], [lambda n: n.op_type == "Neg" and "is slow"])
"""

ONNXSCRIPT_RULE = """
import numpy as np, onnx_ir as ir
from onnxscript.rewriter import RewriteRule

def negate(op, x):
    one = op.Constant(value=ir.tensor(np.float32(1)))
    zero = op.initializer(ir.tensor(np.float32(0)), "zero")
    return op.Sub(zero, op.Mul(x, one))

negation = RewriteRule(lambda op, x: op.Neg(op.Sin(x)), lambda op, x: negate(op, op.Sin(x)))
"""


@pytest.fixture(autouse=True)
def model(qpasses):
    saved("in.onnx", WITH_A_NEGATION)


def applied():
    return json.loads(Path("report.json").read_text())["rules"]


def test_a_rule_in_a_file_runs_and_is_listed(optimize, qpasses):
    Path("mine.py").write_text(OWN_RULE)
    assert optimize("--rules", "mine.py", "--report", "report.json").code == 0
    assert applied() == {"cosine_is_even": 1}
    assert operators("out.onnx") == ["Sin", "Cos"]
    listing = qpasses("rules", "--rules", "mine.py").out.splitlines()
    assert ["cosine_is_even", "rounding", "all"] in [line.split() for line in listing]


def test_a_target_in_a_file_keeps_its_rules_to_itself(optimize):
    Path("mine.py").write_text(OWN_RULE + OWN_TARGET)
    assert optimize("--rules", "mine.py", "--target", "npu").code == 0
    assert optimize("--rules", "mine.py", "--target", "npu", "--exact").code == 4
    optimize("--rules", "mine.py")
    assert "Neg" in operators("out.onnx")


def test_an_installed_package_registers_through_the_entry_point(optimize, monkeypatch, tmp_path):
    Path("npu_rules.py").write_text(OWN_RULE + OWN_TARGET)
    info = Path("npu_rules-1.0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: npu-rules\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[qpasses.rules]\nnpu = npu_rules\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert optimize("--target", "npu").code == 0
    assert operators("out.onnx") == ["Sin", "Cos"]


def test_an_onnxscript_rule_can_be_dropped_in(optimize):
    Path("mine.py").write_text(ONNXSCRIPT_RULE)
    assert optimize("--rules", "mine.py", "--only", "negation", "--report", "report.json").code == 0
    assert applied() == {"negation": 1}
    assert operators("out.onnx") == ["Sin", "Mul", "Sub", "Cos"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\nundefined", "mine.py:2: NameError"),
        ("def", "mine.py: SyntaxError"),
        (OWN_RULE.replace("cosine_is_even", "drop_identity"), "two rules are named"),
        (OWN_RULE.replace("b.Cos(x)", "1 / 0"), "rule cosine_is_even failed at node"),
        (OWN_RULE.replace("op.Neg(x)", "op.Mul(x, 1)"), "a literal in a pattern"),
    ],
)
def test_a_broken_file_gets_one_line(optimize, source, message):
    Path("mine.py").write_text(source)
    code, _, err = optimize("--rules", "mine.py")
    assert (code, err.count("\n")) == (2, 1)
    assert message in err


def test_a_rule_is_explained_with_its_tested_example(qpasses):
    out = qpasses("rules", "drop-identity").out
    assert "- same = Identity(x)" in out
    assert "Declines when: a graph output needs a node of its own" in out
