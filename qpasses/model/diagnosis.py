"""When rewriting fails, find out whether the model was at fault."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from qpasses.errors import InvalidModelError, QpassesError, RuleError
from qpasses.model.formats import one_line
from qpasses.model.stored import StoredModel, blaming
from qpasses.runtime.client import RunFailure, Runtime

_INVALID = re.compile(
    r"(Node \(.*InferenceError\]|Type Error:|Invalid tensor data type|Exception during init).*"
)
"""What onnxruntime says of a wrong model, as against one that it merely has no kernel for."""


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
        runtime.run(stored.proto.SerializeToString(), [], stored.folder)
    except RunFailure as failure:
        if found := _INVALID.search(str(failure)):
            return one_line(found.group())
    return None
