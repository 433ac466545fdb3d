"""The flags of rules whose modules are imported only once a target is chosen."""

from qpasses.rewrite import Option

QLINEAR = Option("qlinear", "for standard: write QLinearConv and QLinearMatMul", default=False)
