"""Every built-in rule against its cases in tests/cases."""

import ast
import inspect
from pathlib import Path

import pytest

import qpasses_rules
from qpasses.rewrite.library import Library
from qpasses.testing import check_attributes, check_case, check_variants, load_cases

LIBRARY = Library.installed()
CASES = load_cases(Path(__file__).with_name("cases"))
RULE_SOURCES = sorted(Path(qpasses_rules.__file__).parent.rglob("*.py"))


def guards_in(source):
    return {
        call.args[-1].value
        for call in ast.walk(ast.parse(source))
        if isinstance(call, ast.Call)
        and getattr(call.func, "id", None) in ("require", "known")
        and isinstance(call.args[-1], ast.Constant)
    }


@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case):
    check_case(case, LIBRARY.step(case.rule))


@pytest.mark.parametrize("case", [case for case in CASES if case.after is not None], ids=str)
def test_variants(case):
    check_variants(case, LIBRARY.step(case.rule))


FIRST_TO_FIRE = {case.rule: case for case in reversed(CASES) if case.after is not None}


@pytest.mark.parametrize("name", FIRST_TO_FIRE)
def test_no_attribute_is_overlooked(name):
    check_attributes(FIRST_TO_FIRE[name], LIBRARY.step(name))


@pytest.mark.parametrize("name", LIBRARY.steps)
def test_rule_has_a_case_that_fires_and_one_for_each_refusal(name):
    step, cases = LIBRARY.step(name), [case for case in CASES if case.rule == name]
    assert step.summary
    assert any(case.after is not None for case in cases)
    assert guards_in(inspect.getsource(step.function)) <= {case.refusal for case in cases}


@pytest.mark.parametrize("path", RULE_SOURCES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_guards_in_shared_helpers_have_cases(path):
    assert guards_in(path.read_text(encoding="utf-8")) <= {case.refusal for case in CASES}
