"""The target for OpenVINO's CPU plug-in."""

from qpasses_rules.targets.openvino.target import OPENVINO

__all__ = ["OPENVINO"]
