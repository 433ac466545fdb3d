"""The default target."""

from qpasses_rules.targets.generic.target import GENERIC

__all__ = ["GENERIC"]
