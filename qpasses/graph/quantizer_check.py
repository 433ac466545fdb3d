"""Reject a QuantizeLinear or DequantizeLinear whose parameters do not fit its tensor."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from qpasses.errors import InvalidModelError
from qpasses.graph.operators import attribute, describe, operand, operator
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE, QuantParams, code_type, is_single
from qpasses.graph.sizes import Dim, Dims, dims
from qpasses.graph.structure import walk

_SCALE_TYPES = ("FLOAT", "FLOAT16", "BFLOAT16", "FLOAT8E8M0")


def check_quantizers(graph: ir.Graph) -> None:
    for node in walk(graph):
        if operator(node) in QUANTIZE + DEQUANTIZE:
            params = QuantParams.of(node)
            for fault in (*_type_faults(node, params), *_shape_faults(node, params)):
                raise InvalidModelError(f"{describe(node)}: {fault}; quantize the model again")


def _type_faults(node: ir.Node, params: QuantParams) -> Iterator[str]:
    if (scale := params.scale.dtype) is not None and scale.name not in _SCALE_TYPES:
        yield f"the scale has type {scale.name.lower()}, expected float, float16 or bfloat16"
    expected = code_type(node)
    if node.op_type == "QuantizeLinear" and (stated := attribute(node, "output_dtype")):
        expected = ir.DataType(stated)
    found = params.zero_point.dtype if params.zero_point is not None else None
    if found is not None and expected is not None and found != expected:
        yield f"the zero point has type {found.name.lower()}, expected {expected.name.lower()}"


def _shape_faults(node: ir.Node, params: QuantParams) -> Iterator[str]:
    data, scale, zero_point = dims(operand(node)), dims(params.scale), dims(params.zero_point)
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
