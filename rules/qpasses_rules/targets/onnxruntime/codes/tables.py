"""Elementwise operators between two 8-bit tensors are a function of 256 codes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import gcd, prod

import numpy as np
from onnx_ir import DataType, Graph, Node, Value

from qpasses.graph.elementwise import UNARY
from qpasses.graph.operators import operand, operator
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, Dequantized, QuantParams
from qpasses.graph.sizes import dims, rank
from qpasses.graph.structure import use_count
from qpasses.ops import MICROSOFT
from qpasses.rewrite import EXACT, Array, Builder, Const, Editor, graph_pass
from qpasses.runtime.client import RunFailure
from qpasses_rules.common.running import run_nodes
from qpasses_rules.common.shapes import reshape_to
from qpasses_rules.targets.onnxruntime.analysis.node_units import EIGHT_BIT

# What an operator costs on onnxruntime for each element, in passes over a float tensor.
_LOOKUP_COST = 8
_COSTS = {
    **dict.fromkeys([*UNARY, "Pow", f"{MICROSOFT}.Gelu", f"{MICROSOFT}.FastGelu"], 4),
    **dict.fromkeys(["Abs", "Add", "Clip", "LeakyRelu", "Max", "Min", "Mul", "Neg"], 1),
    **dict.fromkeys(["Relu", "Sub", *QUANTIZE], 1),
    **dict.fromkeys(["Div", "HardSigmoid", "HardSwish", "Sigmoid"], 2),
    **dict.fromkeys(DEQUANTIZE, 0.75),
}
_ROWS = 8
"""GatherElements gives a row to each thread, so the table has several, all alike."""
_LONG_ROW = 1024
"""From this length it is cheap to repeat the table for every row, which needs no Reshape."""

_TABLES = "qpasses.tables"


@dataclass
class _Family:
    """The nodes whose results depend on one tensor of codes, element by element, and no other."""

    origin: Value
    nodes: list[Node] = field(default_factory=list)

    @property
    def results(self) -> list[Value]:
        return [node.outputs[0] for node in self.nodes if operator(node) in QUANTIZE]

    @property
    def tables(self) -> dict[Value, Array]:
        """Kept on the origin, so that later rounds need not run the chain again."""
        tables: dict[Value, Array] = self.origin.meta.setdefault(_TABLES, {})
        return tables


@graph_pass(numerics=EXACT)
def tabulate_elementwise(editor: Editor) -> None:
    """Replace a chain of elementwise operators between 8-bit tensors by a table, or by nothing.

    onnxruntime runs the chain on all 256 codes. A step that gives back the codes it was given,
    as scaling by a constant usually does, is dropped; what is left becomes a lookup if that is
    quicker, or if the target objects to the chain.
    """
    families = _families(editor.nodes())
    try:
        _tabulate(
            editor, [family for family in families if {*family.results} - family.tables.keys()]
        )
    except RunFailure:
        return
    for family in families:
        results, tables = family.results, family.tables
        first_with = {_key(_all_codes(family.origin)): family.origin}
        for result in results:
            first = first_with.setdefault(_key(tables[result]), result)
            if first is not result and first.graph is not None:
                _replace(editor, result, partial(_same, first))
        for result in reversed(results):
            if _is_illegal(editor, result) or _saving(result, family) > _LOOKUP_COST:
                _replace(editor, result, partial(_look_up, family.origin, tables[result]))


def _families(nodes: Iterable[Node]) -> list[_Family]:
    families: dict[tuple[Value, Graph | None], _Family] = {}
    origins: dict[Value, Value] = {}
    for node in nodes:
        name = operator(node)
        if name not in _COSTS or node.outputs[0].dtype not in (DataType.FLOAT, *EIGHT_BIT):
            continue
        varying = [value for value in node.inputs if value is not None and not _is_number(value)]
        if name in DEQUANTIZE and varying == [operand(node)] and varying[0].dtype in EIGHT_BIT:
            sources = {None if Const.of(varying[0]) else origins.get(varying[0], varying[0])}
        else:
            sources = {origins.get(value) for value in varying}
        if len(sources) == 1 and (origin := sources.pop()) and _keeps_shape(node, origin):
            origins[node.outputs[0]] = origin
            families.setdefault((origin, node.graph), _Family(origin)).nodes.append(node)
    return [
        family
        for family in families.values()
        if family.results and _computes(family) and _is_closed(family)
    ]


def _is_number(value: Value) -> bool:
    if dequantized := Dequantized.of(value):
        return all(value is None or _is_scalar(value) for value in dequantized.node.inputs)
    return _is_scalar(value)


def _is_scalar(value: Value) -> bool:
    constant = Const.of(value)
    return constant is not None and constant.size == 1


def _keeps_shape(node: Node, origin: Value) -> bool:
    if operator(node) in QUANTIZE + DEQUANTIZE:
        return QuantParams.of(node).per_tensor
    return rank(origin) is not None and rank(node.outputs[0]) == rank(origin)


def _is_closed(family: _Family) -> bool:
    """A chain that enters a subgraph is not: part of it belongs to the outer graph's family."""
    own = {family.origin, *(node.outputs[0] for node in family.nodes)}
    read = (value for node in family.nodes for value in node.inputs if value is not None)
    return all(value in own or _is_number(value) for value in read)


def _computes(family: _Family) -> bool:
    return any(operator(node) not in QUANTIZE + DEQUANTIZE for node in family.nodes)


def _tabulate(editor: Editor, families: Sequence[_Family]) -> None:
    if not families:
        return
    chains = [node for family in families for node in family.nodes]
    numbers = [
        value.producer() for node in chains for value in node.inputs if value and _is_number(value)
    ]
    nodes = [*dict.fromkeys(filter(None, numbers)), *chains]
    codes = {family.origin: _all_codes(family.origin) for family in families}
    found = run_nodes(nodes, codes, editor.runtime)
    for family in families:
        family.tables.update((result, found[result].reshape(-1)) for result in family.results)


def _all_codes(origin: Value) -> Array:
    """In the order of their bytes, so that GatherElements finds a negative code from the end."""
    assert origin.dtype is not None
    return np.arange(256, dtype=np.uint8).view(origin.dtype.numpy())


def _key(table: Array) -> tuple[str, bytes]:
    return table.dtype.name, table.tobytes()


def _replace(editor: Editor, result: Value, build: Callable[[Builder], Value]) -> None:
    if (node := result.producer()) is not None and node.graph is not None:
        editor.rewrite(node, build)


def _is_illegal(editor: Editor, result: Value) -> bool:
    node = result.producer()
    return node is not None and node.graph is not None and editor.wants_lowered(node)


def _same(value: Value, b: Builder) -> Value:
    return value


def _saving(result: Value, family: _Family) -> float:
    """The cost of the nodes that only this result needs."""
    dying_reads: Counter[Value | None] = Counter({result: use_count(result)})
    cost = 0.0
    for node in reversed(family.nodes):
        if node.graph is not None and dying_reads[node.outputs[0]] == use_count(node.outputs[0]):
            dying_reads.update(node.inputs)
            cost += _COSTS[operator(node)]
    return cost


def _look_up(codes: Value, table: Array, b: Builder) -> Value:
    """GatherElements takes a quarter of the time that Gather does for single bytes."""
    shape = dims(codes) or ()
    positions = b.Cast(codes, to=DataType.INT32)
    if shape and isinstance(shape[-1], int) and shape[-1] >= _LONG_ROW:
        tables = b.Expand(table, b.Concat(b.Slice(b.Shape(codes), [0], [-1]), [1], axis=0))
        return b.GatherElements(tables, positions, axis=-1)
    rows = gcd(_ROWS, prod(size for size in shape if isinstance(size, int)))
    found = b.GatherElements(np.tile(table, (rows, 1)), b.Reshape(positions, [rows, -1]), axis=1)
    return reshape_to(b, found, shape) or b.Reshape(found, b.Shape(codes), allowzero=1)
