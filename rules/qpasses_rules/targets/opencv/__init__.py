"""The target for OpenCV's dnn module."""

from qpasses_rules.targets.opencv.target import OPENCV

__all__ = ["OPENCV"]
