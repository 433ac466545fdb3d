"""Reject a model whose nodes do not make a graph, or whose functions never end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

import onnx

from qpasses.base.errors import InvalidModelError
from qpasses.model import limits, node_check
from qpasses.model.formats import one_line
from qpasses.model.protos import Body, bodies, subgraphs_of
from qpasses.model.stored import StoredModel, blaming
from qpasses.model.tensor_check import ELEMENT_TYPES, check_header
from qpasses.model.tensors import byte_count

_Reads = dict[str, onnx.NodeProto]
"""Names, each with a node that reads it."""
_LATEST_OPSET = 2**31 - 1


def check(stored: StoredModel) -> bool:
    """Raise InvalidModelError, or tell whether every node comes after those it reads."""
    model = stored.proto
    with blaming(stored.label):
        _check_interface(model.graph)
        checker = _Checker(_opsets(model.opset_import))
        checker.check_whole(model.graph)
        for function in model.functions:
            _Checker(checker.opsets | _opsets(function.opset_import)).check_whole(function)
        if model.functions:
            _check_calls(model)
        _check_sparse(checker.sparse)
    return checker.is_sorted


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {node_check.canonical_domain(entry.domain): entry.version for entry in imports}
    for domain, version in opsets.items():
        if not 0 <= version <= _LATEST_OPSET or not isinstance(domain, str):
            raise InvalidModelError(f"there is no opset {version} of {domain or 'ai.onnx'!r}")
    return opsets


def _check_interface(graph: onnx.GraphProto) -> None:
    if not graph.output:
        raise InvalidModelError("the graph has no outputs")
    for declared in graph.input:
        kind, element = declared.type.WhichOneof("value"), declared.type.tensor_type.elem_type
        if not kind or (kind == "tensor_type" and element not in ELEMENT_TYPES):
            raise InvalidModelError(f"input {declared.name!r} has no type")


class _Checker:
    def __init__(self, opsets: dict[str, int]) -> None:
        self.opsets = opsets
        self.is_sorted = True
        self.sparse: list[onnx.SparseTensorProto] = []

    def check_whole(self, body: Body) -> None:
        for name, node in self._check(body).items():
            raise InvalidModelError(f"{_describe(node)} reads {name!r}, which nothing defines")

    def _check(self, body: Body) -> _Reads:
        """Give what the body reads from outside itself."""
        nodes = list(body.node)
        sources = _sources(body, nodes)
        if isinstance(body, onnx.GraphProto):
            self.sparse += body.sparse_initializer
        outside: _Reads = {}
        needs, is_sorted = [], True
        for position, node in enumerate(nodes):
            needed = []
            for name, reader in self._reads(node).items():
                if (source := sources.get(name)) is None:
                    outside[name] = reader
                elif source >= 0:
                    needed.append(source)
                    is_sorted &= source < position
            needs.append(needed)
        if not is_sorted:
            self.is_sorted = False
            _check_acyclic(nodes, needs)
        for name in _names(body.output):
            if name not in sources:
                raise InvalidModelError(f"nothing in graph {body.name!r} gives its output {name!r}")
        return outside

    def _reads(self, node: onnx.NodeProto) -> _Reads:
        for fault in node_check.faults(node, self.opsets):
            raise InvalidModelError(f"{_describe(node)} {fault}")
        if node.op_type == "Constant":
            self.sparse += (
                attr.sparse_tensor for attr in node.attribute if attr.name == "sparse_value"
            )
        reads = dict.fromkeys(node.input[:], node)
        reads.pop("", None)
        for subgraph in subgraphs_of(node):
            reads |= self._check(subgraph)
        return reads


def _sources(body: Body, nodes: Sequence[onnx.NodeProto]) -> dict[str, int]:
    """Give the position of the node that defines each name; -1 for inputs and initializers."""
    given = _names(body.input)
    if len(set(given)) < len(given):
        raise InvalidModelError(f"two inputs are named {Counter(given).most_common(1)[0][0]!r}")
    if isinstance(body, onnx.GraphProto):
        given += _names([*body.initializer, *(sparse.values for sparse in body.sparse_initializer)])
    sources = dict.fromkeys(given, -1)
    for position, node in enumerate(nodes):
        for name in filter(None, node.output[:]):
            if name in sources:
                raise InvalidModelError(f"{_describe(node)} defines {name!r} a second time")
            sources[name] = position
    if "" in sources or not all(isinstance(name, str) for name in sources):
        raise InvalidModelError("a value has no name, or one that is not UTF-8")
    return sources


def _names(values: Iterable[str | onnx.ValueInfoProto | onnx.TensorProto]) -> list[str]:
    return [value if isinstance(value, str | bytes) else value.name for value in values]


def _check_acyclic(nodes: Sequence[onnx.NodeProto], needs: Sequence[list[int]]) -> None:
    try:
        TopologicalSorter(dict(enumerate(needs))).prepare()
    except CycleError as error:
        node = nodes[min(error.args[1])]
        raise InvalidModelError(f"the graph has a cycle through {_describe(node)}") from error


def _check_sparse(tensors: Iterable[onnx.SparseTensorProto]) -> None:
    dense_bytes = 0
    for sparse in tensors:
        name = sparse.values.name
        dense = onnx.TensorProto(name=name, data_type=sparse.values.data_type, dims=sparse.dims)
        check_header(dense)
        if (dense_bytes := dense_bytes + byte_count(dense)) > limits.MAX_SPARSE_BYTES:
            raise InvalidModelError(
                f"its sparse tensors stand for more than {limits.MAX_SPARSE_BYTES:,} bytes"
            )
        try:
            onnx.checker.check_sparse_tensor(sparse)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise InvalidModelError(f"sparse tensor {name!r}: {one_line(error)}") from error


def _check_calls(model: onnx.ModelProto) -> None:
    uses = {(body.domain, body.name, body.overload): _operators(body) for body in model.functions}
    callees = {function: used.keys() & uses.keys() for function, used in uses.items()}
    try:
        callees_first = list(TopologicalSorter(callees).static_order())
    except CycleError as error:
        raise InvalidModelError(f"function {error.args[1][0][1]!r} calls itself") from error
    depth: dict[Hashable, int] = {}
    size: dict[Hashable, int] = {}
    for function in callees_first:
        depth[function] = 1 + max((depth[callee] for callee in callees[function]), default=0)
        if depth[function] > limits.MAX_CALL_DEPTH:
            raise InvalidModelError(f"functions are nested more than {limits.MAX_CALL_DEPTH} deep")
        size[function] = sum(n * size.get(used, 1) for used, n in uses[function].items())
    called = sum(n * size.get(used, 0) for used, n in _operators(model.graph).items())
    if called > limits.MAX_INLINED_NODES:
        raise InvalidModelError(
            f"its function calls stand for more than {limits.MAX_INLINED_NODES:,} nodes"
        )


def _operators(body: Body) -> Mapping[tuple[str, str, str], int]:
    nodes = (node for inner in bodies(body) for node in inner.node)
    return Counter((node.domain, node.op_type, node.overload) for node in nodes)


def _describe(node: onnx.NodeProto) -> str:
    if node.name or not node.output:
        return f"node {node.name!r} ({node.op_type})"
    return f"the {node.op_type} node of {node.output[0]!r}"
