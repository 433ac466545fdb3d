"""The table of the standard operators whose inference is ours rather than ONNX's."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from qpasses.graph.inference.symbols import Symbols
from qpasses.ops import Fact

Transfer: TypeAlias = Callable[[ir.Node, Symbols], Fact | list[Fact] | None]
"""Facts about a node's outputs from those about its inputs. None defers to ONNX's own."""

TRANSFERS: dict[str, Transfer] = {}


def infers(*operators: str) -> Callable[[Transfer], Transfer]:
    def register(transfer: Transfer) -> Transfer:
        TRANSFERS.update(dict.fromkeys(operators, transfer))
        return transfer

    return register
