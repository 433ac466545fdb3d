"""The ways to quantize a matmul. Each is one class, and a target lists those that it runs."""

from collections.abc import Mapping
from typing import Any

from qpasses_rules.quantize.grids import Grid
from qpasses_rules.quantize.schemes.blocks import IntegerBlocks, WeightOnly
from qpasses_rules.quantize.schemes.dynamic import DynamicInt8
from qpasses_rules.quantize.schemes.per_token import PerTokenInt8
from qpasses_rules.quantize.schemes.scheme import Scheme
from qpasses_rules.quantize.schemes.static import StaticInt8, StaticQDQ

__all__ = [
    "DynamicInt8", "IntegerBlocks", "PerTokenInt8", "Scheme", "StaticInt8", "StaticQDQ",
    "WeightOnly", "parse_scheme",
]  # fmt: skip

_BY_ACTIVATION: dict[str, type[Scheme]] = {
    "DYNAMIC": DynamicInt8,
    "FLOAT": WeightOnly,
    "PER_BLOCK": IntegerBlocks,
    "PER_TOKEN": PerTokenInt8,
}


def parse_scheme(plain: Mapping[str, Any]) -> Scheme:
    """Make a scheme of plain data, as a rule's cases give it."""
    if "range" in plain:
        static = StaticInt8 if plain.get("has_contrib", True) else StaticQDQ
        return static(grid=Grid.spanning(*plain["range"]))
    return _BY_ACTIVATION[plain["activation"]](**plain.get("weight", {}))
