"""Integer-only inference: layers accumulate in int32, and a multiplier and a shift rescale."""

from qpasses_rules.integer.fixed_point import RequantizationError, multiplier_and_shift, requantize

__all__ = ["RequantizationError", "multiplier_and_shift", "requantize"]
