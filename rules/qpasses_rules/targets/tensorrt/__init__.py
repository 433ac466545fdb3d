"""The target for TensorRT."""

from qpasses_rules.targets.tensorrt.target import TENSORRT

__all__ = ["TENSORRT"]
