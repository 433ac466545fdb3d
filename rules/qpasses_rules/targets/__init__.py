"""The built-in targets. The `qpasses.rules` entry point names this module."""

from qpasses_rules.targets.generic import GENERIC
from qpasses_rules.targets.onnxruntime import ONNXRUNTIME
from qpasses_rules.targets.portable import ARITHMETIC, QDQ, STANDARD

__all__ = ["ARITHMETIC", "GENERIC", "ONNXRUNTIME", "QDQ", "STANDARD"]
