"""The valid quantized nodes that onnxruntime's CPU provider refuses, at load or when run."""

from collections.abc import Callable

from onnx_ir import DataType, Node

from qpasses.graph.operators import input_at, operand, operator
from qpasses.graph.quantization import code_type, is_single
from qpasses.graph.sizes import dims

_LAST_QUANTIZER_OPSET = 27
_SCALE_TYPES = (DataType.FLOAT, DataType.FLOAT16, None)


def _varies(node: Node, *positions: int) -> bool:
    parameters = (input_at(node, position) for position in positions)
    return any(dims(parameter) is not None and not is_single(parameter) for parameter in parameters)


def _quantizer(node: Node) -> str | None:
    if (node.version or 0) > _LAST_QUANTIZER_OPSET:
        return f"has no kernel after opset {_LAST_QUANTIZER_OPSET}"
    real = operand(node) if node.op_type == "QuantizeLinear" else node.outputs[0]
    if operand(node, 1).dtype not in _SCALE_TYPES or real.dtype not in _SCALE_TYPES:
        return "has a kernel only for float32 and float16"
    return "has no kernel for float4" if code_type(node) == DataType.FLOAT4E2M1 else None


def _cast(node: Node) -> str | None:
    types = operand(node).dtype, node.outputs[0].dtype
    return "has no kernel for float4" if DataType.FLOAT4E2M1 in types else None


def _qlinear_product(node: Node) -> str | None:
    x, w, y = (value.dtype for value in (operand(node), operand(node, 3), node.outputs[0]))
    signed, unsigned = DataType.INT8, DataType.UINT8
    with_kernel = [(unsigned, unsigned, unsigned), (unsigned, signed, unsigned), (signed,) * 3]
    if None not in (x, w, y) and (x, w, y) not in with_kernel:
        return "has no kernel for this mix of types"
    return "takes one scale for its input and result" if _varies(node, 1, 2, 6, 7) else None


_CHECKS: dict[str, Callable[[Node], str | None]] = {
    "QuantizeLinear": _quantizer,
    "DequantizeLinear": _quantizer,
    "QLinearConv": _qlinear_product,
    "QLinearMatMul": _qlinear_product,
    "Cast": _cast,
    "MatMulInteger": lambda node: "takes one input zero point" if _varies(node, 2) else None,
    "ConvInteger": lambda node: "takes one weight zero point" if _varies(node, 3) else None,
}


def no_cpu_kernel(node: Node) -> str | None:
    """A quantized operator in a form that the CPU provider has no kernel for."""
    check = _CHECKS.get(operator(node))
    return check(node) if check else None
