"""A validating optimizer for quantized ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING

from qpasses.errors import (
    IllegalNodesError,
    InvalidModelError,
    MismatchError,
    OutputError,
    QpassesError,
    RuleError,
    UnverifiedError,
    UsageError,
)

if TYPE_CHECKING:
    from qpasses.inspector import inspect
    from qpasses.optimizer import Result, optimize
    from qpasses.verifier import Verification, verify

__version__ = "0.1.0"
__all__ = [
    "IllegalNodesError",
    "InvalidModelError",
    "MismatchError",
    "OutputError",
    "QpassesError",
    "Result",
    "RuleError",
    "UnverifiedError",
    "UsageError",
    "Verification",
    "inspect",
    "optimize",
    "verify",
]

# Imported on first use, so that `qpasses --help` does not wait for onnx.
_HOMES = {
    "inspect": "qpasses.inspector",
    "optimize": "qpasses.optimizer",
    "Result": "qpasses.optimizer",
    "verify": "qpasses.verifier",
    "Verification": "qpasses.verifier",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'qpasses' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
