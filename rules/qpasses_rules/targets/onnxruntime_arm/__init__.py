"""The target for onnxruntime's CPU provider on 64-bit ARM."""

from qpasses_rules.targets.onnxruntime_arm.target import ONNXRUNTIME_ARM

__all__ = ["ONNXRUNTIME_ARM"]
