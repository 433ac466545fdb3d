"""What inference can say of a value, and the table of operators that say it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from qpasses.graph.sizes import Dim, Dims
from qpasses.inference.symbols import Symbols


class Fact(NamedTuple):
    type: ir.DataType | ir.TypeProtocol | None
    """The element type of a tensor, or the whole type of anything else."""
    dims: Sequence[Dim | None] | None = None
    """None within it is a dimension that nothing is known about."""
    contents: Dims | None = None


Transfer: TypeAlias = Callable[[ir.Node, Symbols], Fact | list[Fact] | None]
"""Facts about a node's outputs from those about its inputs. None defers to ONNX's own."""

TRANSFERS: dict[str, Transfer] = {}


def infers(*operators: str) -> Callable[[Transfer], Transfer]:
    def register(transfer: Transfer) -> Transfer:
        TRANSFERS.update(dict.fromkeys(operators, transfer))
        return transfer

    return register
