"""The target for MIGraphX."""

from qpasses_rules.targets.migraphx.target import MIGRAPHX

__all__ = ["MIGRAPHX"]
