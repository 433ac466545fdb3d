"""A stored graph as a dataflow over names, from which any part can be cut out and run.

Validation reads the stored protobuf and not the IR, so that it shares no fault with the rewriter.
"""

from __future__ import annotations

import graphlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from itertools import filterfalse
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx

from qpasses import ops
from qpasses.base.arrays import Array
from qpasses.graph.operators import RANDOM
from qpasses.runtime import tensors

_T = TypeVar("_T")
_POSITION = attrgetter("position")
_FIRST_IR_WITH_OVERRIDES = 4
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})
_LAYERS = frozenset({"DynamicQuantizeLSTM", "Einsum", "GRU", "LSTM", "RNN"})
_TYPE_ATTRIBUTES = ("dtype", "output_dtype", "to")
_LISTED_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@dataclass(eq=False, slots=True)
class Node:
    proto: onnx.NodeProto
    op: str
    inputs: tuple[str, ...]
    """By position, blank where an optional one is left out."""
    reads: tuple[str, ...]
    """The inputs, and the outer values that its subgraphs use."""
    writes: tuple[str, ...]
    bodies: dict[str, onnx.GraphProto]
    definition: ops.Operator
    position: int = 0
    facts: dict[object, Any] = field(default_factory=dict)
    """What `once_per_node` has worked out."""

    @classmethod
    def of(cls, proto: onnx.NodeProto) -> Node:
        # Slices of protobuf's lists are several times quicker than its iterators.
        op, inputs, bodies = proto.op_type, tuple(proto.input[:]), bodies_of(proto)
        captured = [name for body in bodies.values() for name in _captures(body)] if bodies else ()
        reads = tuple(filter(None, dict.fromkeys((*inputs, *captured))))
        writes = tuple(filter(None, proto.output[:]))
        return cls(proto, op, inputs, reads, writes, bodies, ops.lookup(domain_of(proto), op))

    def input(self, position: int | None) -> str:
        return self.inputs[position] if position is not None and position < len(self.inputs) else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        """Give the attribute's value, else the default of its description, else `default`."""
        for stated in self.proto.attribute:
            if stated.name == name:
                return onnx.helper.get_attribute_value(stated)
        implied = self.definition.defaults.get(name)
        return default if implied is None else implied

    @property
    def is_layer(self) -> bool:
        """Whether it is a matmul, a convolution or a recurrent layer, in any form."""
        return self.definition.has(ops.Trait.MATMUL | ops.Trait.CONVOLUTION) or self.op in _LAYERS

    def all_writes(self) -> list[str]:
        """Its outputs, and those of the nodes in its subgraphs."""
        inner = (Node.of(one) for body in self.bodies.values() for one in body.node)
        return [*self.writes, *(name for node in inner for name in node.all_writes())]

    def __str__(self) -> str:
        return f"node {self.proto.name or next(iter(self.writes), '')!r} ({self.op})"


@dataclass(eq=False)
class Program:
    """The nodes that a graph's outputs need, in an order that can run."""

    model: onnx.ModelProto
    folder: Path
    graph: onnx.GraphProto
    outer: Program | None = None
    """The graph around a subgraph. The constants and static values that it lends carry over."""
    frozen: frozenset[str] = frozenset()
    """Initializers that are also inputs, but count as constants."""
    owner: object = None
    """Keeps `folder` in being, if it is temporary. For a piece, the program that it is cut from."""
    nodes: list[Node] = field(init=False)
    producers: dict[str, Node] = field(init=False)
    constants: Mapping[str, onnx.TensorProto] = field(init=False)
    _bodies: dict[tuple[Node, str], Program] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        own = {one.name: one for one in self.graph.initializer if one.name not in self.defaults}
        self.constants, listed = own, []
        if outer := self.outer:
            captured = outer.static.intersection(_captures(self.graph))
            listed = [Node.of(node.proto) for node in outer.ancestry(captured)]
            names = captured.union(*(node.reads for node in listed))
            own |= {name: outer.constants[name] for name in names if name in outer.constants}
        for proto in self.graph.node:
            if proto.op_type == "Constant" and (tensor := _constant_of(proto)) is not None:
                own[proto.output[0]] = tensor
            else:
                listed.append(Node.of(proto))
        for position, node in enumerate(in_order(listed)):
            node.position = position
        self.producers = {name: node for node in listed for name in node.writes}
        self.nodes = self.ancestry(self.outputs)
        if len(self.nodes) < len(listed):
            self.producers = {name: node for node in self.nodes for name in node.writes}

    @classmethod
    def of(cls, model: onnx.ModelProto, folder: Path = Path(), owner: object = None) -> Program:
        return cls(model, folder, model.graph, owner=owner)

    def copy(self) -> Program:
        """Give one whose protobuf may be edited."""
        return Program.of(deepcopy(self.model), self.folder, self.owner)

    def giving(self, names: Collection[str]) -> Program:
        """Give the part of the main graph that computes these values, as its outputs."""
        whole = deepcopy(self.model)
        declared = {output.name: output for output in self.graph.output}
        del whole.graph.output[:]
        whole.graph.output.extend(declared.get(n) or onnx.ValueInfoProto(name=n) for n in names)
        needed = {node.writes for node in self.ancestry(names)}
        for at in reversed(range(len(whole.graph.node))):
            proto = whole.graph.node[at]
            if proto.op_type != "Constant" and (*filter(None, proto.output),) not in needed:
                del whole.graph.node[at]
        return Program.of(whole, self.folder, self.owner)

    def freezing(self, names: Collection[str]) -> Program:
        return replace(self, frozen=self.frozen.union(names)) if names else self

    def body(self, node: Node, name: str) -> Program:
        if (node, name) not in self._bodies:
            self._bodies[node, name] = Program(self.model, self.folder, node.bodies[name], self)
        return self._bodies[node, name]

    @property
    def outermost(self) -> Program:
        around = self.outer or self.owner
        return around.outermost if isinstance(around, Program) else self

    @cached_property
    def outputs(self) -> list[str]:
        return [one.name for one in self.graph.output]

    @cached_property
    def inputs(self) -> dict[str, onnx.TypeProto]:
        """What a caller may feed, those with defaults included."""
        return {one.name: one.type for one in self.graph.input if one.name not in self.constants}

    @cached_property
    def defaults(self) -> dict[str, onnx.TensorProto]:
        """Initializers that a caller may override."""
        if self.outer or self.model.ir_version < _FIRST_IR_WITH_OVERRIDES:
            return {}
        names = {one.name for one in self.graph.input} - self.frozen
        return {one.name: one for one in self.graph.initializer if one.name in names}

    @cached_property
    def opsets(self) -> dict[str, int]:
        return {domain_of(one): one.version for one in self.model.opset_import}

    @cached_property
    def readers(self) -> Mapping[str, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                found[name].append(node)
        return dict(found)

    @cached_property
    def sparse(self) -> dict[str, onnx.SparseTensorProto]:
        """The sparse constants, its own and those that it captures."""
        own = {tensor.values.name: tensor for tensor in self.graph.sparse_initializer}
        return (self.outer.sparse if self.outer else {}) | own

    @cached_property
    def static(self) -> set[str]:
        """The values that no input has a say in."""
        names = {*self.constants, *self.sparse}
        for node in self.nodes:
            if node.op not in RANDOM and not node.bodies and names.issuperset(node.reads):
                names.update(node.writes)
        return names

    @cached_property
    def nested(self) -> list[Program]:
        """This program and those of its subgraphs, at any depth."""
        bodies = (self.body(node, name) for node in self.nodes for name in node.bodies)
        return [self, *(program for body in bodies for program in body.nested)]

    @cached_property
    def operators(self) -> set[str]:
        return {node.op for program in self.nested for node in program.nodes}

    @cached_property
    def halves(self) -> set[int]:
        """The 16-bit float types that it takes, stores or converts to, in any subgraph."""
        stated = {one.tensor_type.elem_type for one in self.inputs.values()}
        for part in self.nested:
            stated.update(one.data_type for one in part.constants.values())
            attributes = (one for node in part.nodes for one in node.proto.attribute)
            stated.update(one.i for one in attributes if one.name in _TYPE_ATTRIBUTES)
        return stated.intersection(tensors.HALVES)

    @property
    def rounds_by_run(self) -> bool:
        """Whether a piece may round otherwise on its own than within the whole.

        onnxruntime rounds to half precision only where a run ends, and its quantized LSTM gives
        each thread's share of the batch a scale of its own.
        """
        return bool(self.halves) or "DynamicQuantizeLSTM" in self.operators

    @cached_property
    def weights(self) -> int:
        """How many numbers it stores, those of its subgraphs included."""
        stored = {name: one for part in self.nested for name, one in part.constants.items()}
        return sum(math.prod(one.dims) for one in (stored | self.defaults).values())

    def ancestry(
        self, names: Iterable[str], stop: Callable[[str], bool] | None = None
    ) -> list[Node]:
        """The nodes that compute the values from those for which `stop` holds, in order."""
        found: set[Node] = set()
        pending = list(names)
        while pending:
            node = self.producers.get(pending.pop())
            if node is not None and node not in found:
                found.add(node)
                pending += filterfalse(stop, node.reads) if stop else node.reads
        return sorted(found, key=_POSITION)

    def leaves(self, nodes: Sequence[Node]) -> list[str]:
        """What the nodes must be fed."""
        written = {name for node in nodes for name in node.writes}
        read = dict.fromkeys(name for node in nodes for name in node.reads)
        return [name for name in read if name not in written and name not in self.static]

    def has(self, name: str) -> bool:
        return name in self.producers or name in self.constants or name in self.readers

    def array(self, name: str) -> Array | None:
        """The value of a constant."""
        tensor = self.constants.get(name)
        return None if tensor is None else tensors.load(tensor, self.folder)

    def piece(
        self, nodes: Sequence[Node], fed: Mapping[str, onnx.TypeProto], wanted: Collection[str]
    ) -> onnx.ModelProto:
        """A model of the nodes, and of the constants and static nodes that they need."""
        needed = (name for node in nodes for name in node.reads), wanted
        static = {name for some in needed for name in some if name in self.static} - fed.keys()
        members = dict.fromkeys([*self.ancestry(static, fed.__contains__), *nodes])
        model = onnx.ModelProto(
            ir_version=max(self.model.ir_version, _FIRST_IR_WITH_OVERRIDES),
            opset_import=self.model.opset_import,
            functions=self.model.functions,
        )
        graph = model.graph
        graph.name = "piece"
        graph.node.extend(node.proto for node in sorted(members, key=_POSITION))
        read = dict.fromkeys([*(name for node in members for name in node.reads), *wanted])
        for name in read:
            if name in fed:
                graph.input.add(name=name, type=fed[name])
            elif name in self.constants:
                graph.initializer.append(self.constants[name])
                graph.initializer[-1].name = name
        graph.sparse_initializer.extend(self.sparse[name] for name in read if name in self.sparse)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
        return model


def once_per_node(function: Callable[[Node, Program], _T]) -> Callable[[Node, Program], _T]:
    """Keep a function's answer with the node, which belongs to one program."""

    @wraps(function)
    def cached(node: Node, program: Program) -> _T:
        if function not in node.facts:
            node.facts[function] = function(node, program)
        answer: _T = node.facts[function]
        return answer

    return cached


def domain_of(owner: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if owner.domain == "ai.onnx" else owner.domain


def bodies_of(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    if not node.domain and node.op_type not in _CONTROL_FLOW:
        return {}
    return {one.name: one.g for one in node.attribute if one.HasField("g")}


def _captures(body: onnx.GraphProto) -> Iterator[str]:
    own = {one.name for one in body.input} | {one.name for one in body.initializer}
    own.update(name for node in body.node for name in node.output)
    for node in body.node:
        yield from (name for name in Node.of(node).reads if name not in own)
    yield from (one.name for one in body.output if one.name not in own)


def _constant_of(node: onnx.NodeProto) -> onnx.TensorProto | None:
    if domain_of(node) or len(node.attribute) != 1:
        return None
    stated = node.attribute[0]
    if dtype := _LISTED_CONSTANTS.get(stated.name):
        listed = np.array(onnx.helper.get_attribute_value(stated), dtype)
        return onnx.numpy_helper.from_array(listed)
    return stated.t if stated.name == "value" else None


def in_order(nodes: list[Node]) -> list[Node]:
    """Sort the nodes so that they can run. An order that can is kept."""
    written_at = {name: at for at, node in enumerate(nodes) for name in node.writes}
    if all(written_at.get(name, -1) < at for at, node in enumerate(nodes) for name in node.reads):
        return nodes
    needs = {
        at: [written_at[name] for name in node.reads if name in written_at]
        for at, node in enumerate(nodes)
    }
    return [nodes[at] for at in graphlib.TopologicalSorter(needs).static_order()]
