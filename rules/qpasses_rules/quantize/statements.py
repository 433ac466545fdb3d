"""Let a statement use the float operator that a rule replaces, where numpy has none."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx_ir import Node, serde

from qpasses.rewrite import Array
from qpasses.runtime.client import Runtime

_IR_VERSION, _ANY_OPSET = 8, 13


def as_function(node: Node, runtime: Runtime) -> Callable[..., Array]:
    """Give a function that runs the operator on arrays, with None for an absent input."""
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
