"""A model under construction. Each node is run as it is added, so only valid ones get in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qpasses.graph.operators import signature
from qpasses.rewrite import Array
from qpasses.runtime.client import RunFailure, Runtime
from qpasses.runtime.program import Program

SAMPLES = 2
"""Inputs are drawn twice, at two sizes. An axis is dynamic where the two differ."""

_MOST_ELEMENTS, _LARGEST_FLOAT = 20_000, 1e4


class Unfit(Exception):
    """What was asked for does not suit the tensors at hand."""


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    examples: tuple[Array, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.examples[0].dtype

    @property
    def rank(self) -> int:
        return self.examples[0].ndim

    @property
    def shape(self) -> list[int | str]:
        """A dynamic axis is named for its sizes, so that equal ones share a name."""
        axes = zip(*(one.shape for one in self.examples), strict=True)
        return [sizes[0] if len(set(sizes)) == 1 else "n{}_{}".format(*sizes) for sizes in axes]

    def size(self, axis: int) -> int:
        """The length of an axis that has to be static."""
        if not -self.rank <= axis < self.rank or isinstance(size := self.shape[axis], str):
            raise Unfit
        return size

    def info(self, *, shaped: bool = True) -> onnx.ValueInfoProto:
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        shape = self.shape if shaped else [None] * self.rank
        return helper.make_tensor_value_info(self.name, element, shape)


class Draft:
    """`d.Mul(x, 2.0)` adds a node. A keyword is an attribute or an input, as the opset has it."""

    def __init__(self, random: Random, opset: int, runtime: Runtime) -> None:
        self.random, self.opset = random, opset
        self.numbers = np.random.default_rng(random.getrandbits(64))
        self.nodes: list[onnx.NodeProto] = []
        self.functions: list[onnx.FunctionProto] = []
        self.initializers: dict[str, onnx.TensorProto] = {}
        self.inputs: list[Tensor] = []
        self.tensors: dict[str, Tensor] = {}
        self.pool: list[Tensor] = []
        """What a new node may read, oldest first."""
        self.quantizes = 0.0
        """The chance that a weight or a result is quantized."""
        self._runtime, self._serial = runtime, count()

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def one_of(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def axis(self, x: Tensor) -> int:
        if not x.rank:
            raise Unfit
        return self.random.randrange(-x.rank if self.opset > 10 else 0, x.rank)

    def normal(self, *shape: int) -> Array:
        return np.asarray(self.numbers.normal(size=shape), np.float32)

    def pick(self, fits: Callable[[Tensor], object]) -> Tensor:
        """Mostly the newest tensor that fits, which makes chains; at times an older, shared one."""
        if not (fitting := list(filter(fits, self.pool))):
            raise Unfit
        return fitting[-1] if self.chance(0.75) else self.random.choice(fitting)

    def fresh(self, stem: str) -> str:
        return f"{stem}_{next(self._serial)}"

    def register(self, name: str, examples: Sequence[Array]) -> Tensor:
        self.tensors[name] = Tensor(name, tuple(examples))
        return self.tensors[name]

    def add_input(self, name: str, examples: Sequence[Array]) -> Tensor:
        self.inputs.append(self.register(name, examples))
        self.pool.append(self.inputs[-1])
        return self.inputs[-1]

    def constant(self, data: Any, name: str = "") -> Tensor:
        """An initializer or a Constant node; rarely, a default that the caller may override."""
        array, name = np.asarray(data), name or self.fresh("c")
        if array.dtype == np.float64 and not isinstance(data, np.ndarray | np.generic):
            array = array.astype(np.float32)
        tensor, stored = (
            self.register(name, [array] * SAMPLES),
            numpy_helper.from_array(array, name),
        )
        if self.chance(0.1):
            self.nodes.append(helper.make_node("Constant", [], [name], value=stored))
        else:
            self.initializers[name] = stored
            self.inputs += [tensor] if self.chance(0.01) else []
        return tensor

    def __getattr__(self, op_type: str) -> Callable[..., Tensor]:
        return lambda *inputs, **keywords: self.op(op_type, 1, *inputs, **keywords)[0]

    def op(self, operator: str, outputs: int, /, *inputs: Any, **keywords: Any) -> list[Tensor]:
        domain, _, op_type = operator.rpartition(".")
        operands = dict(enumerate(inputs))
        formal = signature(domain, op_type, self.opset)
        for position, name in enumerate(formal.inputs if formal else ()):
            if name in keywords:
                operands[position] = keywords.pop(name)
        stated = {at: self._name_of(one) for at, one in operands.items() if one is not None}
        names = [stated.get(at, "") for at in range(max(stated, default=-1) + 1)]
        results = [self.fresh(op_type.lower()) for _ in range(outputs)]
        return self.add(helper.make_node(op_type, names, results, domain=domain, **keywords))

    def add(self, node: onnx.NodeProto) -> list[Tensor]:
        read = [self.tensors[name] for name in names_read(node) if name in self.tensors]
        written = list(filter(None, node.output))
        outputs = list(map(helper.make_empty_tensor_value_info, written))
        found = self.run(self.model([node], read, outputs), read)
        examples = [[sample[name] for sample in found] for name in written]
        if not all(_is_tame(arrays) for arrays in examples):
            raise Unfit
        self.nodes.append(node)
        results = list(map(self.register, written, examples))
        self.pool += results
        return results

    @contextmanager
    def inner_scope(self) -> Iterator[list[onnx.NodeProto]]:
        """Collect the nodes added meanwhile, which nothing outside may read."""
        outer_nodes, outer_pool = self.nodes, list(self.pool)
        self.nodes = []
        try:
            yield self.nodes
        finally:
            self.nodes, self.pool = outer_nodes, outer_pool

    def model(
        self,
        nodes: Sequence[onnx.NodeProto],
        inputs: Sequence[Tensor],
        outputs: Sequence[onnx.ValueInfoProto],
    ) -> onnx.ModelProto:
        """The nodes with the initializers and functions that they use."""
        read = [name for node in nodes for name in names_read(node)]
        read += [one.name for one in inputs] + [one.name for one in outputs]
        stored = [self.initializers[one] for one in dict.fromkeys(read) if one in self.initializers]
        graph = helper.make_graph(nodes, "g", [one.info() for one in inputs], outputs, stored)
        used = {inner.op_type for node in nodes for inner in nested(node)}
        functions = [one for one in self.functions if one.name in used]
        opsets = self.opsets([*nodes, *(node for one in functions for node in one.node)])
        version = max(8, helper.find_min_ir_version_for(opsets[:1]))
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=version, functions=functions
        )

    def opsets(self, nodes: Sequence[onnx.NodeProto]) -> list[onnx.OperatorSetIdProto]:
        domains = sorted({inner.domain for node in nodes for inner in nested(node)} | {""})
        return [helper.make_opsetid(one, 1 if one else self.opset) for one in domains]

    def samples(self, inputs: Sequence[Tensor]) -> list[dict[str, Array]]:
        fed = [one for one in inputs if one.name not in self.initializers]
        return [{one.name: one.examples[at] for one in fed} for at in range(SAMPLES)]

    def run(self, model: onnx.ModelProto, inputs: Sequence[Tensor]) -> list[dict[str, Any]]:
        try:
            return self._runtime.run(Program.of(model), self.samples(inputs))
        except RunFailure as failure:
            raise Unfit from failure

    def _name_of(self, operand: Any) -> str:
        return (operand if isinstance(operand, Tensor) else self.constant(operand)).name


def nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from nested(inner)


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and whatever its subgraphs take from outside."""
    names = list(node.input)
    for graph in (attribute.g for attribute in node.attribute):
        own = {one.name for one in graph.input} | {one.name for one in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        names += [name for inner in graph.node for name in names_read(inner) if name not in own]
    return list(dict.fromkeys(filter(None, names)))


def _is_tame(examples: Sequence[Any]) -> bool:
    """Small tensors of one rank, whose floats are far from overflow."""
    return all(
        isinstance(one, np.ndarray)
        and one.ndim == examples[0].ndim
        and one.size <= _MOST_ELEMENTS
        and (one.dtype.kind != "f" or (abs(one) < _LARGEST_FLOAT).all())
        for one in examples
    )
