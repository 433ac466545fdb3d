"""A validating optimizer for quantized ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING

from qpasses.base.errors import (
    IllegalNodesError,
    InvalidModelError,
    MismatchError,
    OutputError,
    QpassesError,
    RuleError,
    UnverifiedError,
    UsageError,
)
from qpasses.commands.api import compare, inspect, optimize, quantize, record, verify

if TYPE_CHECKING:
    from qpasses.commands.job import Result
    from qpasses.commands.verify import Verification

__version__ = "0.3.0"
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
    "compare",
    "inspect",
    "optimize",
    "quantize",
    "record",
    "verify",
]

# Imported on first use, so that `qpasses --help` does not wait for onnx.
_HOMES = {"Result": "qpasses.commands.job", "Verification": "qpasses.commands.verify"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'qpasses' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
