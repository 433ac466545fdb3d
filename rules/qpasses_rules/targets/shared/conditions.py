"""The words in which runtime targets state what they refuse."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import TypeAlias

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import attribute, input_at, operand, operator, producer, signature_of
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, QuantParams, code_type, is_single
from qpasses.graph.sizes import dims, static_size
from qpasses.ops import MICROSOFT
from qpasses.rewrite import Const, Dequantized, Objection

Condition: TypeAlias = Callable[[Node], object]

QUANTIZERS = (*QUANTIZE, *DEQUANTIZE)
ARITHMETIC = ("Add", "Div", "Mul", "Sub")

# onnxruntime writes these without a domain, at any opset.
_UNOFFICIAL = ("LayerNormalization", "SimplifiedLayerNormalization")
# Operators that let a large constant through to their result at about its size.
_CARRIERS = (
    "Add", "Cast", "Concat", "Expand", "Gather", "Identity", "Max", "Min", "Mul", "Neg", "Reshape",
    "Slice", "Squeeze", "Sub", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
)  # fmt: skip
_MAX_VALUES_SEARCHED = 64


def objects_to(operators: str | Collection[str], when: Condition, reason: str) -> Objection:
    """An objection to those nodes of these operators that meet the condition."""
    names = frozenset([operators] if isinstance(operators, str) else operators)
    return described(
        lambda node: reason if operator(node) in names and when(node) else None,
        f"{listed(names)}: it {reason}.",
    )


def described(objection: Objection, text: str) -> Objection:
    """Give an objection the docstring that the manual's list of faults shows."""
    objection.__doc__ = text
    return objection


def listed(operators: Collection[str]) -> str:
    return ", ".join(sorted({name.removeprefix(f"{MICROSOFT}.") for name in operators}))


def microsoft(names: str) -> list[str]:
    return [f"{MICROSOFT}.{name}" for name in names.split()]


def types(names: str) -> frozenset[DataType]:
    return frozenset(DataType[name.upper()] for name in names.split())


def extensions(*operators: str) -> Objection:
    """An objection to every operator outside ai.onnx but these."""
    known = frozenset((*operators, *_UNOFFICIAL))

    def objection(node: Node) -> str | None:
        if operator(node) in known or (not node.domain and signature_of(node)):
            return None
        return "is not an operator that the runtime is known to compute correctly"

    return described(objection, f"Any operator outside `ai.onnx`, but for {listed(operators)}.")


def lacks_types(lacked: Collection[DataType]) -> Objection:
    def objection(node: Node) -> str | None:
        dtype = next((dtype for dtype in types_at(node) if dtype in lacked), None)
        return (
            None if dtype is None else f"uses {dtype.name.lower()}, a type that the runtime lacks"
        )

    return described(objection, f"Any tensor of {listed([one.name.lower() for one in lacked])}.")


def types_at(node: Node) -> Iterator[DataType]:
    values = (*node.inputs, *node.outputs)
    return (value.dtype for value in values if value is not None and value.dtype)


def has_input(*positions: int) -> Condition:
    return lambda node: any(input_at(node, position) is not None for position in positions)


def has_attribute(*names: str) -> Condition:
    """Whether any of them is set to something other than 0."""
    return lambda node: any(attribute(node, name) for name in names)


def omits(name: str) -> Condition:
    return lambda node: name not in node.attributes


def has_vector(*positions: int) -> Condition:
    """Whether any of these parameters is more than one number."""
    return lambda node: any(
        (value := input_at(node, position)) and not is_single(value) for position in positions
    )


def has_codes(dtypes: Collection[DataType]) -> Condition:
    return lambda node: code_type(node) in dtypes


def has_zero_point(node: Node) -> bool:
    """Whether a quantizer's zero point may be other than 0."""
    zero_point = QuantParams.of(node).constant_zero_point
    return zero_point is None or bool(zero_point.any())


def has_computed_parameters(node: Node) -> bool:
    return any(value and not Const.of(value) for value in node.inputs[1:])


def has_short_block(node: Node) -> bool:
    params, shape = QuantParams.of(node), dims(operand(node))
    length = shape[params.axis] if params.block_size and shape else 0
    return not isinstance(length, int) or bool(length and length % params.block_size)


def has_vector_operand(*positions: int) -> Condition:
    return lambda node: any(len(dims(operand(node, at)) or ()) == 1 for at in positions)


def readers(node: Node, *operators: str) -> list[Node]:
    return [user for user in node.outputs[0].consumers() if operator(user) in operators]


def reached(node: Node, through: Collection[str], *operators: str) -> list[Node]:
    """The nodes of these operators that read the node's result, directly or through others."""
    passed = [node]
    for source in passed:
        if len(passed) < _MAX_VALUES_SEARCHED:
            passed += [user for user in readers(source, *through) if user not in passed]
    return [user for source in passed for user in readers(source, *operators)]


def origin(value: Value, through: Collection[str], *operators: str) -> Node | None:
    """The node of these operators that computes the value, or what others make of it."""
    while source := producer(value, *through):
        value = operand(source)
    return producer(value, *operators)


def stored(value: Value | None) -> Const | None:
    """The constant that the value is, or is dequantized from."""
    return Const.of(source.codes if (source := Dequantized.of(value)) else value)


def has_free_size(value: Value | None) -> bool:
    shape = dims(value)
    return shape is None or not all(isinstance(size, int) for size in shape)


def has_free_batch(node: Node) -> bool:
    return static_size(operand(node), 0) is None


def reads_a_mask(steps: float) -> Condition:
    """Whether a constant of more than so many steps reaches a quantizer, as attention masks do."""

    def condition(node: Node) -> bool:
        scale = QuantParams.of(node).constant_scale
        if scale is None or not scale.size:
            return False
        limit = steps * float(np.abs(scale).min())
        return any(size > limit for size in _constant_sizes(operand(node)))

    return condition


def _constant_sizes(result: Value) -> Iterator[float]:
    """The largest magnitude in each float constant that is carried into the value."""
    found = [result]
    for value in found:
        if constant := Const.of(value):
            yield float(np.abs(constant.array).max(initial=0))
        elif (source := producer(value, "ConstantOfShape")) and (
            fill := attribute(source, "value")
        ):
            yield abs(float(fill.numpy().item()))
        elif (source := producer(value, *_CARRIERS)) and len(found) < _MAX_VALUES_SEARCHED:
            found += [x for x in source.inputs if x and is_float(x) and x not in found]


def is_float(value: Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()
