"""Where a layer begins and ends, in whatever form a tool wrote it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from qpasses.runtime.program import Node, Program
from qpasses.validation.alignment.structure import MEASURES

CONVERSIONS = frozenset({
    "Cast", "CastLike", "DequantizeLinear", "DynamicQuantizeLinear", "Identity", "QuantizeLinear",
})  # fmt: skip
"""Their result stands for the numbers of their input."""

_FINISHING = frozenset({"Add", "Cast", "Div", "Mul", "Sub"})
_KEEP_A_SCALE = frozenset({"Cast", "Clip", "Div", "Max", "Mul", "Reciprocal", "Reshape"})
_MAX_SEARCHED = 200


def has_weight(node: Node, program: Program) -> bool:
    return node.is_layer and not program.static.isdisjoint([*node.inputs[:2], weight_of(node)])


def is_quantized(node: Node, program: Program) -> bool:
    """Tell whether the node is a layer whose weight is codes, or is made from codes."""
    if not has_weight(node, program):
        return False
    makers = program.ancestry([weight_of(node)]) if weight_of(node) in program.static else ()
    return "NBits" in node.op or any(maker.definition.quantized_inputs for maker in (node, *makers))


def weight_of(node: Node) -> str:
    return node.input(node.definition.find(node.definition.weight))


def data_readers(name: str, program: Program) -> list[Node]:
    return [node for node in program.readers.get(name, ()) if node.op not in MEASURES]


def ends_layer(name: str, program: Program) -> bool:
    """Tell whether the value is worth comparing, or only halfway through a layer.

    A layer takes in its scaling and bias, and a quantizer that only some readers of a value get.
    """
    node, readers = program.producers[name], data_readers(name, program)
    if name in program.outputs:
        return True
    if node.op == "DynamicQuantizeLinear" or _is_scale(name, program) or _is_unit(name, program):
        return False
    if node.op == "QuantizeLinear":
        return any(reader.op != "DequantizeLinear" for reader in readers)
    source = program.producers.get(node.input(0))
    if node.op == "DequantizeLinear" and source and source.op == "QuantizeLinear":
        return len(data_readers(source.inputs[0], program)) == 1
    return not (
        len(readers) == 1 and finishes_layer(readers[0], program) and layer_behind(name, program)
    )


def layer_results(node: Node, program: Program) -> list[str]:
    """Name what a layer gives at first, and after each step that scales it or adds its bias."""
    names = [name := node.writes[0]]
    while not ends_layer(name, program) and len(readers := data_readers(name, program)) == 1:
        names.append(name := readers[0].writes[0])
    return names


def layer_behind(name: str, program: Program) -> Node | None:
    """Find the layer whose result this is, but for scaling and bias."""
    node = program.producers.get(name)
    while node and node.op in _FINISHING:
        operands = operands_of(node, program)
        is_product = node.op == "Mul" and _integer_products(operands, program)
        if len(operands) != 1 and not is_product:
            return None
        node = program.producers.get((_integer_products(operands, program) or operands)[0])
    return node if node and node.is_layer else None


def _integer_products(names: Sequence[str], program: Program) -> list[str]:
    """Pick the results of MatMulInteger or ConvInteger that are float, but lack a scale."""
    casts = (node for node in map(program.producers.get, names) if node and node.op == "Cast")
    sources = {node.writes[0]: program.producers.get(node.inputs[0]) for node in casts}
    return [name for name, source in sources.items() if source and source.op.endswith("Integer")]


def next_weighted_layer(name: str, program: Program) -> Node | None:
    pending, seen = deque(data_readers(name, program)), set[Node]()
    while pending and len(seen) < _MAX_SEARCHED:
        if has_weight(node := pending.popleft(), program):
            return node
        if node not in seen:
            seen.add(node)
            pending += (
                reader for result in node.writes for reader in data_readers(result, program)
            )
    return None


def finishes_layer(node: Node, program: Program) -> bool:
    """Tell whether the node scales, or adds a bias to, the value that a layer has begun."""
    return node.op in _FINISHING and layer_behind(node.writes[0], program) is not None


def operands_of(node: Node, program: Program) -> list[str]:
    """Name the inputs that are neither static nor the scale of a dynamic quantizer."""
    return [name for name in _variables(node, program) if not _is_scale(name, program)]


def _is_unit(name: str, program: Program) -> bool:
    """Tell whether the value is an activation over its own scale, or the codes of one."""
    node = program.producers.get(name)
    if node and node.op in CONVERSIONS:
        return _is_unit(node.inputs[0], program)
    if node is None or node.op not in ("Div", "Mul"):
        return False
    divisors = node.inputs[1:] if node.op == "Div" else ()
    sources = (program.producers.get(read) for read in node.inputs)
    inverses = (source.inputs[0] for source in sources if source and source.op == "Reciprocal")
    return any(_is_scale(divisor, program) for divisor in (*divisors, *inverses))


def _is_scale(name: str, program: Program) -> bool:
    if (node := program.producers.get(name)) is None:
        return False
    if node.op == "DynamicQuantizeLinear":
        return name == node.writes[1]
    source = program.producers.get(node.input(0))
    if node.op == "ReduceMax" and source and source.op == "Abs":  # A scale for each token.
        return True
    variables = _variables(node, program) if node.op in _KEEP_A_SCALE else []
    return len(variables) == 1 and _is_scale(variables[0], program)


def _variables(node: Node, program: Program) -> list[str]:
    return [name for name in node.reads if name not in program.static]
