"""Help for the statements of lossy rules."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx
from onnx_ir import Node, Value, serde

from qpasses.graph.operators import attribute, operand
from qpasses.rewrite import Array, Builder
from qpasses.runtime.client import Runtime
from qpasses.runtime.program import Program
from qpasses_rules.quantize.recipes import Quantizer
from qpasses_rules.quantize.weights import Codes

_IR_VERSION, _ANY_OPSET = 8, 13
_CHECKED_ROWS, _CHECKED_COLUMNS, _CHUNK = 4, 256, 1 << 22
_MOST_STEPS = 8
"""Rounding errs by 0.3 steps in root mean square, and GPTQ by about one. A fault errs by dozens."""
_ROUNDING = 8 * np.finfo(np.float32).eps
"""Of the norms of its operands: how far the order of summation moves a dot product."""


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
        with runtime.load(Program.of(model), capped=False) as session:
            return np.asarray(session.run(feeds)["result"])

    return function


def stated_bias(
    codes: Codes, built: Array | None, quantizer: Quantizer, weight: Array
) -> Array | float:
    """Work out a matmul's bias for its statement; NaN unless the codes stand for the weight.

    The builder reads the same codes, so a statement that took them on trust could not catch them.
    Here they must undo the conditioning, on a few random rows. The bias that was `built` is
    taken where it differs by rounding alone, since it is the whole result for an input of zeros.
    """
    conditioner, rng = quantizer.conditioner, np.random.default_rng(0)
    picked = np.unique(np.linspace(0, weight.shape[1] - 1, _CHECKED_COLUMNS).astype(int))
    x = rng.standard_normal((_CHECKED_ROWS, len(weight)), np.float32)
    x *= 1 if conditioner.factors is None else conditioner.factors
    mixed = replace(conditioner, shift=None).activation(x)
    errors = np.abs(mixed @ codes.real(picked) - x @ weight[:, picked])
    steps = np.abs(codes.scales[:, picked]).max(0) * np.linalg.norm(mixed, axis=1, keepdims=True)
    if not (errors <= _MOST_STEPS * steps).all():
        return np.nan
    if quantizer.mean is None:
        return 0
    center = conditioner.activation(quantizer.mean)
    parts = np.array_split(np.arange(weight.shape[1]), weight.size // _CHUNK + 1)
    kept = np.concatenate([center @ codes.real(part) for part in parts]) if center.any() else 0
    bias = quantizer.mean @ weight - kept
    sizes = np.linalg.norm(quantizer.mean) * np.sqrt(np.einsum("ij,ij->j", weight, weight))
    built = np.zeros_like(bias) if built is None else built
    return np.where(np.abs(bias - built) <= _ROUNDING * sizes, built, bias)


def state(
    b: Builder,
    compute: Callable[..., Array],
    *operands: Value,
    arranged: Callable[[Array], Array] = np.asarray,
) -> None:
    """State the result of the nodes built so far, and what a MatMulNBits among them cancels.

    Its kernel sums unsigned codes, and then takes their offset away. So the statement gets a term
    that is zero until validation nudges the scales, and then is as large as that rounding can be.
    `arranged` takes the rows that the kernel gives to the layout of the result.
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
        return np.asarray(compute(*arrays) + arranged(sums @ offsets.T))

    return b.state(result, operand(node), scales, *operands)
