"""The built-in targets. The `qpasses.rules` entry point names this module.

Rules that it exports beside them run under every target.
"""

from qpasses_rules.float8.matmuls import float8_dynamic_matmul, float8_matmul
from qpasses_rules.targets.generic import GENERIC
from qpasses_rules.targets.integer import INTEGER
from qpasses_rules.targets.onnxruntime import ONNXRUNTIME
from qpasses_rules.targets.portable import ARITHMETIC, QDQ, STANDARD

__all__ = [
    "ARITHMETIC",
    "GENERIC",
    "INTEGER",
    "ONNXRUNTIME",
    "QDQ",
    "STANDARD",
    "float8_dynamic_matmul",
    "float8_matmul",
]
