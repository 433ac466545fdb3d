"""Generated models that are large in one way each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper
from onnx.helper import make_node

from qpasses.base.arrays import Array
from qpasses.model.tensors import refer
from qpasses.ops import MICROSOFT

_LINKS = ("Tanh", "Identity", "Neg", "Identity", "Sin")
_HIDDEN, _INNER, _HEADS, _BLOCK, _VOCABULARY = 4096, 11008, 32, 32, 32000


def chain(count: int) -> onnx.ModelProto:
    """One line of nodes, of which two in five do nothing."""
    names = ["x", *(f"v{at}" for at in range(count))]
    nodes = [make_node(_LINKS[at % 5], [names[at]], [names[at + 1]]) for at in range(count)]
    return _model(nodes, names[-1:])


def wide(count: int) -> onnx.ModelProto:
    """Branches from one value, each with its own constant, that meet in one node."""
    nodes, ends = _branches(count)
    return _model([*nodes, make_node("Concat", ends, ["y"], axis=0)], ["y"])


def many_outputs(count: int) -> onnx.ModelProto:
    return _model(*_branches(count))


def many_users(count: int) -> onnx.ModelProto:
    """A line of nodes that all read one value, each through a copy of the same computation."""
    nodes = [make_node("Identity", ["x"], ["v0"])]
    for at in range(count // 2):
        nodes.append(make_node("Sin", ["x"], [f"s{at}"]))
        nodes.append(make_node("Add", [f"v{at}", f"s{at}"], [f"v{at + 1}"]))
    return _model(nodes, nodes[-1].output)


SHAPES: dict[str, Callable[[int], onnx.ModelProto]] = {
    shape.__name__: shape for shape in (chain, wide, many_outputs, many_users)
}


def _branches(count: int) -> tuple[list[onnx.NodeProto], list[str]]:
    nodes = []
    for at in range(count // 4):
        nodes += [
            make_node("Constant", [], [f"k{at}"], value_float=at + 2.0),
            make_node("Mul", ["x", f"k{at}"], [f"m{at}"]),
            make_node("Tanh", [f"m{at}"], [f"t{at}"]),
            make_node("Identity", [f"t{at}"], [f"y{at}"]),
        ]
    return nodes, [node.output[0] for node in nodes[3::4]]


def _model(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> onnx.ModelProto:
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 8])
    results = [helper.make_tensor_value_info(one, TensorProto.FLOAT, [None, 8]) for one in outputs]
    graph = helper.make_graph(nodes, "generated", [x], results)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def write_decoder(path: Path, gigabytes: float) -> None:
    """A LLaMA-shaped decoder with random int4 weights in external data, written as it is made."""
    data = path.with_name(f"{path.name}.data")
    with data.open("wb") as file:
        decoder = _Decoder(file, data.name)
        state = decoder.embedding()
        while file.tell() < gigabytes * 1e9:
            state = decoder.layer(state)
        logits = decoder.project(decoder.normalized(state), _HIDDEN, _VOCABULARY)
    graph = decoder.graph
    graph.input.append(helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch", "length"]))
    graph.output.append(
        helper.make_tensor_value_info(logits, TensorProto.FLOAT, ["batch", "length", _VOCABULARY])
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)


class _Decoder:
    def __init__(self, file: BinaryIO, location: str) -> None:
        self.graph = onnx.GraphProto(name="decoder")
        self._file, self._location = file, location
        self._random = np.random.default_rng(0)

    def embedding(self) -> str:
        table = self._random.standard_normal((_VOCABULARY // 4, _HIDDEN), np.float32)
        return self._node("Gather", self._weight(table), "ids")

    def layer(self, state: str) -> str:
        normal = self.normalized(state)
        parts = [self.project(normal, _HIDDEN, _HIDDEN) for _ in "qkv"]
        attended = self._node(
            "MultiHeadAttention", *parts, domain=MICROSOFT, num_heads=_HEADS, unidirectional=1
        )
        state = self._node("Add", state, self.project(attended, _HIDDEN, _HIDDEN))
        normal = self.normalized(self._node("Identity", state))
        gate, up = (self.project(normal, _HIDDEN, _INNER) for _ in range(2))
        gated = self._node("Mul", self._node("Mul", gate, self._node("Sigmoid", gate)), up)
        return self._node("Add", state, self.project(gated, _INNER, _HIDDEN))

    def normalized(self, state: str) -> str:
        gain = self._random.uniform(0.5, 1.5, _HIDDEN).astype(np.float32)
        return self._node("LayerNormalization", state, self._weight(gain))

    def project(self, state: str, rows: int, columns: int) -> str:
        words = self._random.bit_generator.random_raw(rows * columns // 16)
        codes = words.view(np.uint8).reshape(columns, rows // _BLOCK, _BLOCK // 2)
        scales = (self._random.random(codes.shape[:2], np.float32) + 1) / 500
        operands = state, self._weight(codes), self._weight(scales)
        return self._node(
            "MatMulNBits", *operands, domain=MICROSOFT, K=rows, N=columns, bits=4, block_size=_BLOCK
        )

    def _weight(self, array: Array) -> str:
        tensor = self.graph.initializer.add(name=f"w{len(self.graph.initializer)}")
        tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor.dims.extend(array.shape)
        refer(tensor, self._location, self._file.tell(), array.nbytes)
        self._file.write(array.data)
        return str(tensor.name)

    def _node(self, op_type: str, *inputs: str, domain: str = "", **attributes: int) -> str:
        output = f"v{len(self.graph.node)}"
        node = self.graph.node.add(op_type=op_type, domain=domain, input=inputs, output=[output])
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        return output
