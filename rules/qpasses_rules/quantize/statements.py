"""Help for the statements of lossy rules."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx_ir import Node, Value, serde

from qpasses.graph.operators import attribute, operand
from qpasses.rewrite import Array, Builder
from qpasses.runtime.client import Runtime

_IR_VERSION, _ANY_OPSET = 8, 13


def as_function(node: Node, runtime: Runtime) -> Callable[..., Array]:
    """Give a function that runs an operator that numpy lacks, with None for an absent input."""
    proto = serde.serialize_node(node)
    opsets = {"": _ANY_OPSET, node.domain: node.version or 1}

    def function(*arrays: Array | None) -> Array:
        proto.input[:] = ["" if x is None else f"operand{k}" for k, x in enumerate(arrays)]
        proto.output[:] = ["result"]
        feeds = {name: x for name, x in zip(proto.input, arrays, strict=True) if x is not None}
        types = {name: onnx.helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feeds.items()}
        inputs = [onnx.helper.make_tensor_value_info(*pair, None) for pair in types.items()]
        graph = onnx.helper.make_graph(
            [proto], "alone", inputs, [onnx.ValueInfoProto(name="result")]
        )
        imports = [onnx.helper.make_opsetid(*pair) for pair in opsets.items()]
        model = onnx.helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)
        (results,) = runtime.run(model.SerializeToString(), [feeds])
        return np.asarray(results["result"])

    return function


def state(b: Builder, compute: Callable[..., Array], *operands: Value) -> None:
    """State the result of the nodes built so far, and what a MatMulNBits among them cancels.

    Its kernel sums unsigned codes, and then takes their offset away. So the statement gets a term
    that is zero until validation nudges the scales, and then is as large as that rounding can be.
    """
    node = next((node for node in b.nodes if node.op_type == "MatMulNBits"), None)
    if node is None:
        return b.state(compute, *operands)
    scales, (bits, block, columns) = (
        operand(node, 2),
        (attribute(node, name) for name in ("bits", "block_size", "N")),
    )
    assert scales.const_value is not None
    stored = scales.const_value.numpy()

    def result(x: Array, nudged: Array, *arrays: Array) -> Array:
        sums = np.add.reduceat(x, range(0, x.shape[-1], block), axis=-1)
        offsets = 2 ** (bits - 1) * (nudged - stored).reshape(columns, -1)
        return np.asarray(compute(*arrays) + sums @ offsets.T)

    return b.state(result, operand(node), scales, *operands)
