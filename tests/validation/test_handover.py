"""A model that was a rewrite's candidate is not run again as the next one's original."""

import pytest

from qpasses.model.stored import read
from qpasses.options import Options
from qpasses.runtime.client import Session
from qpasses.testing import parse_model
from qpasses.validation.baseline import Baseline
from qpasses.validation.handover import Handover
from qpasses.validation.validator import Validator


def model(body):
    return read(parse_model(f"g (float[4, 8] x) => (float[4, 8] y) {{ {body} }}"))


FIRST, SECOND = model("n = Neg(x) y = Neg(n)"), model("y = Identity(x)")


@pytest.mark.parametrize(
    ("following", "sign", "is_run"), [(SECOND, 1, False), (model("y = Neg(x)"), -1, True)]
)
def test_outputs_are_handed_over_to_the_same_model_alone(
    runtime, monkeypatch, following, sign, is_run
):
    handover, runs, run = Handover(), [], Session.run
    assert not Validator(FIRST, Options(), runtime, handover=handover).judge(SECOND, None).error()
    monkeypatch.setattr(Session, "run", lambda *given: runs.append(given) or run(*given))
    found = Baseline(following, Options(), runtime, handover).run()
    assert bool(runs) == is_run
    for sample, output in zip(found.samples, found.outputs["y"], strict=True):
        assert (output == sign * sample["x"]).all()


def test_an_inner_step_reports_no_distance_as_deployed(runtime):
    for is_inner in (False, True):
        validator = Validator(FIRST, Options(), runtime, deployed=True, is_inner=is_inner)
        details = validator.judge(SECOND, None).details
        assert ("deployed" in details, bool(details["notes"])) == (not is_inner, not is_inner)
