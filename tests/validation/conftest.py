import tempfile

import pytest

from qpasses.base.options import Options
from qpasses.model.stored import read
from qpasses.runtime.client import Runtime
from qpasses.testing import parse_model
from qpasses.validation.validator import Validator


@pytest.fixture(scope="package")
def runtime():
    with Runtime() as shared:
        yield shared


@pytest.fixture(autouse=True)
def private_temporary_folder(tmp_path, monkeypatch):
    """Where the regions of failures go."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def judge(runtime):
    """The verdict on two models, each a graph in text or a ModelProto."""

    def verdict(original, candidate, history=None, opset=21, deployed=False, **options):
        original, candidate = (
            read(parse_model(one, opset) if isinstance(one, str) else one)
            for one in (original, candidate)
        )
        validator = Validator(
            original, Options.of("optimize", **options), runtime, deployed=deployed
        )
        return validator.judge(candidate, history)

    return verdict
