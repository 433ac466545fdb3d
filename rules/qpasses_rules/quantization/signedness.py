"""Move codes between int8 and uint8.

`(code + 128) - (zero_point + 128)` is the same number, and the two ranges correspond, so the
shift is exact for any zero point as long as everything in a region moves at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.analysis.layers import weight_position
from qpasses.analysis.units import quantizer
from qpasses.graph.operators import input_at, operand, operator
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.rewrite import EXACT, Array, Builder, Const, Editor, QuantParams, graph_pass, require
from qpasses_rules.quantization.regions import Region, region_at, regions, ties
from qpasses_rules.quantization.zero_points import default_zero_point

INT8, UINT8 = DataType.INT8, DataType.UINT8

_NEED_ONE_TYPE = frozenset({"Add", "Concat", "Mul", "Where"})
_LARGE_TABLE = 2**22
_TAKE_ANY_PAIR = frozenset({"ConvInteger", "MatMulInteger"})


class Conversion(NamedTuple):
    """Other codes for the same numbers."""

    codes: Callable[[Array], Array]
    """For constant codes and zero points alike."""
    scale: Callable[[Array], Array] | None = None
    """For the scales of quantizers, which must then be constant."""


@graph_pass(numerics=EXACT)
def activations_to_uint8(editor: Editor) -> None:
    """Store int8 activations, and the constants that they are combined with, as uint8.

    On x86 onnxruntime has fast kernels only for uint8 activations, and converts by itself only a
    quantizer with a single reader. Weights stay int8, which is the quicker pairing.
    """
    shift_regions(editor, INT8, _is_activation)


@graph_pass(numerics=EXACT)
def symmetric_uint8_to_int8(editor: Editor) -> None:
    """Turn uint8 with zero point 128 into int8 with zero point 0, data and zero point together."""
    shift_regions(editor, UINT8, _is_symmetric)


def shift_regions(editor: Editor, source: DataType, wanted: Callable[[Region], bool]) -> None:
    """Give each wanted region of the source type the other 8-bit type, where that can be done."""
    nodes = editor.nodes()
    order = {node: position for position, node in enumerate(nodes)}
    for region in regions(nodes, source):
        if wanted(region):
            recode(editor, region, order, Conversion(flipped))


def recode(editor: Editor, region: Region, order: Mapping[Node, int], convert: Conversion) -> bool:
    """Rebuild a region in one rewrite, with every constant and zero point converted.

    A node that is not in `order` was built since that was taken, and its region waits a round.
    """
    if not all(node in order for node in region.ties):
        return False
    members = sorted(region.ties, key=order.__getitem__)
    return editor.rewrite(members[-1], partial(_rebuild, region, members, convert), members)


def flipped(codes: Array) -> Array:
    """int8 plus 128 as uint8, or uint8 less 128 as int8: either way the top bit changes."""
    other = np.uint8 if codes.dtype == np.int8 else np.int8
    return np.asarray(codes.view(np.uint8) ^ np.uint8(128)).view(other)


def _rebuild(
    region: Region, members: Sequence[Node], convert: Conversion, b: Builder
) -> Sequence[Value | None]:
    require(not region.pinned, "something outside the region reads or writes its codes")
    shifted: dict[Value, Value] = {}
    for node in members:
        inputs = _shifted_inputs(b, node, region, convert, shifted)
        require(_has_kernel(node, inputs), "int8 x uint8 has no kernel")
        changes = {"output_dtype": None} if operator(node) in QUANTIZE else {}
        attributes = {**node.attributes, **changes}
        results = b.multi(operator(node), len(node.outputs), *inputs, **attributes)
        for old, new in zip(node.outputs, results, strict=True):
            if old in region.values:
                shifted[old] = new
            elif old.name and node is not b.root:
                b.also_replace(old, new)
    return results


def _shifted_inputs(
    b: Builder, node: Node, region: Region, convert: Conversion, shifted: dict[Value, Value]
) -> list[Value | None]:
    inputs = dict(enumerate(node.inputs))
    if convert.scale and operator(node) in QUANTIZE + DEQUANTIZE:
        inputs[1] = b.constant(convert.scale(np.asarray(QuantParams.of(node).constant_scale)))
    for tie in region.ties[node]:
        for position in (*tie.codes, *tie.zero_points):
            if (value := inputs.get(position)) is not None:
                if constant := Const.of(value):
                    shifted[value] = shifted.get(value) or b.constant(convert.codes(constant.array))
                inputs[position] = shifted[value]
            elif position in tie.zero_points:
                inputs[position] = b.constant(convert.codes(default_zero_point(node, region.dtype)))
    return [inputs.get(position) for position in range(max(inputs) + 1)]


def _has_kernel(node: Node, inputs: Sequence[Value | None]) -> bool:
    operands = [inputs[tie.codes[0]] for tie in ties(node) if tie.codes]
    types = [one.dtype for one in operands if one is not None]
    return node.op_type in _TAKE_ANY_PAIR or types != [INT8, UINT8]


def _is_symmetric(region: Region) -> bool:
    zero_points = [Const.of(one) for one in region.zero_points()]
    return bool(zero_points) and all(one and one.is_all(128) for one in zero_points)


def _is_activation(region: Region) -> bool:
    quantizers = region.nodes(*QUANTIZE)
    if not all(QuantParams.of(node).per_tensor for node in quantizers + region.nodes(*DEQUANTIZE)):
        return False
    if any(map(_has_pinned_signed_weight, region.ties)):
        return False
    if any(not operand(node).is_initializer() for node in quantizers):
        return True
    uses = list(_uses(region))
    if any(position == weight_position(node) for node, position in uses):
        return False
    if any(weight_position(node) for node, _ in uses):
        return True
    # An embedding table is not worth rewriting for the sake of the one sum that follows it.
    is_small = all(one.size < _LARGE_TABLE for one in map(Const.of, region.values) if one)
    return is_small and any(
        node.op_type in _NEED_ONE_TYPE and quantizer(node.outputs[0]) for node, _ in uses
    )


def _has_pinned_signed_weight(node: Node) -> bool:
    """Such an integer operator could saturate on uint8 activations, with no way to prevent it."""
    position = weight_position(node)
    weight = region_at(node, position) if position else None
    return weight is not None and weight.dtype == INT8 and weight.pinned


def _uses(region: Region) -> Iterator[tuple[Node, int]]:
    """Where the region's values are read, as codes or dequantized."""
    for node, own in region.ties.items():
        if operator(node) in DEQUANTIZE:
            yield from node.outputs[0].uses()
        else:
            yield from ((node, at) for tie in own for at in tie.codes if input_at(node, at))
