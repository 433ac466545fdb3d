"""Which rules made which node."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

_KEY = "qpasses.provenance"


class Provenance(NamedTuple):
    rules: tuple[str, ...] = ()
    """Those that made the node, or the nodes it stands for, or rewired its inputs. Oldest first."""
    generation: int = 0
    """How many rewrites in a row led to the node."""


_ORIGINAL = Provenance()


def provenance(node: ir.Node) -> Provenance:
    found: Provenance = node.meta.get(_KEY, _ORIGINAL)
    return found


def rules_behind(nodes: Iterable[ir.Node]) -> list[str]:
    return [name for node in nodes for name in provenance(node).rules]


def record(node: ir.Node, rules: Iterable[str], generation: int = 0) -> None:
    before = provenance(node)
    merged = tuple(dict.fromkeys((*before.rules, *rules)))
    node.meta[_KEY] = Provenance(merged, max(before.generation, generation))
