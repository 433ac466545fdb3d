"""Reject a quantized operator whose scales or zero points do not fit their tensors."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from qpasses.base.errors import InvalidModelError
from qpasses.graph.operators import (
    attribute,
    definition,
    describe,
    input_at,
    operand,
    operator,
    quantized_inputs,
)
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, QuantParams, code_type, is_single
from qpasses.graph.sizes import Dim, Dims, dims, product
from qpasses.graph.structure import walk
from qpasses.ops import MICROSOFT, QuantizedInput, Trait

_SCALE_TYPES = ("FLOAT", "FLOAT16", "BFLOAT16", "FLOAT8E8M0")


def check_quantizers(graph: ir.Graph) -> None:
    for node in walk(graph):
        for fault in _faults(node):
            raise InvalidModelError(f"{describe(node)}: {fault}; quantize the model again")


def _faults(node: ir.Node) -> Iterator[str]:
    name = operator(node)
    if name in QUANTIZE + DEQUANTIZE:
        params = QuantParams.of(node)
        stated = node.op_type == "QuantizeLinear" and attribute(node, "output_dtype")
        codes = ir.DataType(stated) if stated else code_type(node)
        yield from _type_faults(codes, params.scale, params.zero_point)
        yield from _shape_faults(node, params)
    elif name == f"{MICROSOFT}.MatMulNBits":
        yield from _packing_faults(node)
    else:
        inputs = quantized_inputs(node)
        for codes_read, at in inputs:
            yield from _operand_faults(node, codes_read, at, is_weight=at is inputs[-1][1])


def _type_faults(
    codes: ir.DataType | None, scale: ir.Value | None, zero_point: ir.Value | None
) -> Iterator[str]:
    if codes is not None and codes.is_floating_point() and codes.bitwidth > 8:
        yield f"the codes have type {codes.name.lower()}, expected an integer or float8 type"
    if scale is not None and scale.dtype is not None and scale.dtype.name not in _SCALE_TYPES:
        yield f"the scale has type {scale.dtype.name.lower()}, expected float, float16 or bfloat16"
    found = zero_point.dtype if zero_point is not None else None
    if found is not None and codes is not None and found != codes:
        yield f"the zero point has type {found.name.lower()}, expected {codes.name.lower()}"


def _operand_faults(
    node: ir.Node, codes: ir.Value, at: QuantizedInput, is_weight: bool
) -> Iterator[str]:
    scale = input_at(node, at.scale)
    zero_point = input_at(node, at.zero_point)
    yield from _type_faults(codes.dtype, scale, zero_point)
    if (expected := _channels(node, dims(codes), is_weight)) is None:
        return
    for what, parameter in ("scale", scale), ("zero point", zero_point):
        if (found := dims(parameter)) and len(found) == 1 and not is_single(parameter):
            yield from _mismatch(f"{what} of input {at.codes}", found, expected)


def _channels(node: ir.Node, shape: Dims | None, is_weight: bool) -> Dims | None:
    """Give the shape that a vector of parameters must have, or None if there is no telling."""
    described = definition(node)
    is_conv = described.has(Trait.CONVOLUTION)
    if not described.has(Trait.INTEGER) or not described.weight:
        return () if described.result else None
    if not is_weight:
        return () if is_conv else None
    return (shape[0 if is_conv or attribute(node, "transB") else -1],) if shape else None


def _packing_faults(node: ir.Node) -> Iterator[str]:
    depth, columns, block_size = (attribute(node, name) for name in ("K", "N", "block_size"))
    if min(depth, columns, block_size) < 1:
        yield f"K, N and block_size are {depth}, {columns} and {block_size}, expected 1 or more"
        return
    bits, blocks = attribute(node, "bits", 4), -(-depth // block_size)
    zero_point = input_at(node, 3)
    is_packed = zero_point is not None and zero_point.dtype == ir.DataType.UINT8
    for what, value, per_column in (
        ("weight", operand(node, 1), blocks * block_size * bits // 8),
        ("scale", operand(node, 2), blocks),
        ("zero point", zero_point, -(-blocks * bits // 8) if is_packed else blocks),
    ):
        found = product(dims(value) or [0])
        if isinstance(found, int) and found not in (0, columns * per_column):
            yield f"the {what} has {found} elements, expected {columns * per_column}"


def _shape_faults(node: ir.Node, params: QuantParams) -> Iterator[str]:
    data, scale, zero_point = dims(operand(node)), dims(params.scale), dims(params.zero_point)
    if params.block_size < 0:
        yield f"the block_size is {params.block_size}, expected 0 or more"
    if scale is None:
        return
    if params.per_tensor:
        if zero_point is not None and not is_single(params.zero_point):
            yield from _mismatch("zero point", zero_point, scale)
        return
    if not params.block_size and len(scale) != 1:
        yield f"the scale has rank {len(scale)}, expected 0 or 1 without a block_size"
    if zero_point is not None:
        yield from _mismatch("zero point", zero_point, scale)
    if data is None or (not params.block_size and not isinstance(scale[0], int)):
        return
    if not -len(data) <= params.axis < len(data):
        yield f"the axis is {params.axis}, expected one of the {len(data)} of its input"
        return
    yield from _mismatch("scale", scale, _expected_scale(data, params))


def _expected_scale(data: Dims, params: QuantParams) -> Dims:
    length = data[params.axis]
    if not params.block_size:
        return (length,)
    expected: list[Dim] = list(data)
    expected[params.axis] = -(-length // params.block_size) if isinstance(length, int) else length
    return tuple(expected)


def _mismatch(parameter: str, found: Dims, expected: Dims) -> Iterator[str]:
    if len(found) != len(expected) or any(
        isinstance(mine, int) and isinstance(theirs, int) and mine != theirs
        for mine, theirs in zip(found, expected, strict=True)
    ):
        yield f"the {parameter} has shape {ir.Shape(found)}, expected {ir.Shape(expected)}"
