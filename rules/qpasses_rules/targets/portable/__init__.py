"""The targets that name a subset of ai.onnx: `standard`, `qdq` and `arithmetic`."""

from qpasses_rules.targets.portable.target import ARITHMETIC, QDQ, STANDARD

__all__ = ["ARITHMETIC", "QDQ", "STANDARD"]
