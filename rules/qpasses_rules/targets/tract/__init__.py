"""The target for tract."""

from qpasses_rules.targets.tract.target import TRACT

__all__ = ["TRACT"]
