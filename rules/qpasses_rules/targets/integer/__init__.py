"""The target with no float between layers. Its lowerings are in `qpasses_rules.integer`."""

from qpasses_rules.targets.integer.target import INTEGER

__all__ = ["INTEGER"]
