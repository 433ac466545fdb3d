"""When rewriting fails, find out whether the model was at fault."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from qpasses.base.errors import InvalidModelError, QpassesError, RuleError
from qpasses.model.formats import one_line
from qpasses.model.stored import StoredModel, blaming
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Cause, RunFailure
from qpasses.runtime.program import Program


@contextmanager
def suspecting(stored: StoredModel, runtime: Runtime) -> Iterator[None]:
    """Rules assume that types, axes and shapes fit. Checking them first would slow every run."""
    try:
        yield
    except Exception as error:
        with blaming(stored.label):
            if isinstance(error, InvalidModelError):
                raise
            is_crash = isinstance(error, RuleError) or not isinstance(error, QpassesError)
            if is_crash and (fault := _fault(stored, runtime)):
                raise InvalidModelError(fault) from error
        raise


def _fault(stored: StoredModel, runtime: Runtime) -> str | None:
    try:
        runtime.run(Program.of(stored.proto, stored.folder), [])
    except RunFailure as failure:
        if failure.cause != Cause.UNSUPPORTED:
            return one_line(failure)
    return None
