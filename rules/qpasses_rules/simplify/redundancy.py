"""What is never used, and what is there twice."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from operator import eq

from onnx_ir import Attr, AttributeType, DataType, Graph, Node, Value

from qpasses.graph.operators import COMMUTATIVE, RANDOM, definition, operand
from qpasses.graph.sizes import rank
from qpasses.graph.structure import graphs, subgraphs
from qpasses.model.tensors import FileTensor, is_large
from qpasses.ops import MICROSOFT, Trait
from qpasses.rewrite import EXACT, Builder, Const, Dequantized, Editor, Quantized, graph_pass

_FINGERPRINT = "qpasses.fingerprint"
_PREFIX_BYTES = 256
_CHUNK_BYTES = 2**20


@graph_pass(numerics=EXACT)
def remove_dead_code(editor: Editor) -> None:
    """Remove the nodes and constants that no output depends on."""
    for node in reversed(editor.nodes()):
        for value in node.outputs:
            editor.erase_if_dead(value)
    for graph in graphs(editor.model.graph):
        for value in list(graph.initializers.values()):
            editor.erase_if_dead(value)


@graph_pass(numerics=EXACT)
def merge_duplicate_constants(editor: Editor) -> None:
    """Store once the constants that have the same type, shape and bytes.

    A weight that several subgraphs hold moves to the main graph. The zero point of codes that a
    ReduceSum adds up stays apart: OpenVINO gets such a sum wrong if another quantizer shares it.
    So do the zero points of two int8 weights: under `session.x64quantprecision`
    onnxruntime makes a uint8 copy for each layer, and fails when two get one name.
    """
    summed, main = _summed_zero_points(editor.nodes()), editor.model.graph
    lookalikes: dict[Hashable, list[Const]] = defaultdict(list)
    for graph in graphs(main):
        for value in list(graph.initializers.values()):
            constant = Const.of(value)
            if constant is None or constant.dtype == DataType.STRING or value.is_graph_output():
                continue
            if value in summed and not constant.is_all(0):
                continue
            # Runtimes infer shapes from a small constant only within its own graph.
            is_weight = is_large(constant.dtype, constant.tensor.nbytes)
            if not is_weight and _is_copied_to_uint8(value, graph):
                continue
            earlier = lookalikes[main if is_weight else graph, _fingerprint(constant)]
            twins = (other for other in earlier if _same_bytes(other, constant))
            if twin := next(twins, None):
                if (home := twin.value.graph) is not None and home not in (graph, main):
                    main.register_initializer(home.initializers.pop(twin.value.name or ""))
                editor.forward(value, twin.value)
            else:
                earlier.append(constant)


@graph_pass(numerics=EXACT)
def merge_common_subexpressions(editor: Editor) -> None:
    """Compute once what two nodes compute from the same inputs.

    Random operators draw afresh, and unknown ones and local functions might, so none is merged.
    """
    first_seen: dict[Hashable, Node] = {}
    functions = editor.model.functions
    for node in editor.nodes():
        if node.graph is None or not _is_pure(node) or node.op_identifier() in functions:
            continue
        first = first_seen.setdefault(_computation(node), node)
        if first is not node and first.graph is not None:
            editor.rewrite(node, partial(_results_of, first))


def _is_copied_to_uint8(value: Value, graph: Graph) -> bool:
    """Tell whether a node of this graph reads the value as an int8 weight, or beside one."""
    readers = value.consumers() if value.dtype == DataType.INT8 else ()
    return any(
        read and read.dtype == DataType.INT8 and Const.of(read) and (rank(read) or 0) > 1
        for node in readers
        if node.graph is graph and definition(node).quantized
        for read in node.inputs
    )


def _summed_zero_points(nodes: Sequence[Node]) -> set[Value | None]:
    found = set()
    for node in (node for node in nodes if node.op_type == "ReduceSum"):
        source = operand(node)
        while (mover := source.producer()) and definition(mover).has(Trait.MOVES_DATA):
            source = operand(mover)
        if real := Dequantized.of(source):
            found.add(real.params.zero_point)
            found.add(codes.params.zero_point if (codes := Quantized.of(real.codes)) else None)
    return found


def _results_of(node: Node, _: Builder) -> Sequence[Value]:
    return node.outputs


def _chunks(constant: Const, length: int) -> Iterator[bytes]:
    """Yield the bytes piece by piece, so that a weight is read no further than need be."""
    tensor = constant.tensor
    if isinstance(tensor, FileTensor):
        return (tensor.read(start, length) for start in range(0, tensor.nbytes, length))
    data = tensor.tobytes()
    return (data[start : start + length] for start in range(0, len(data), length))


def _fingerprint(constant: Const) -> Hashable:
    meta = constant.value.meta
    if _FINGERPRINT not in meta:
        prefix = next(_chunks(constant, _PREFIX_BYTES), b"")
        meta[_FINGERPRINT] = constant.dtype, constant.shape, prefix
    fingerprint: Hashable = meta[_FINGERPRINT]
    return fingerprint


def _same_bytes(first: Const, second: Const) -> bool:
    if first.tensor.nbytes <= _PREFIX_BYTES:
        return True
    return all(map(eq, _chunks(first, _CHUNK_BYTES), _chunks(second, _CHUNK_BYTES)))


def _is_pure(node: Node) -> bool:
    draws = node.op_type in RANDOM or node.op_type.endswith("Dropout")
    return node.domain in ("", MICROSOFT) and not draws and not subgraphs(node)


def _computation(node: Node) -> Hashable:
    inputs = frozenset(node.inputs) if node.op_type in COMMUTATIVE else tuple(node.inputs)
    attributes = frozenset(map(_attribute_key, node.attributes.values()))
    outputs = tuple(bool(value.name) for value in node.outputs)
    return node.graph, node.domain, node.op_type, inputs, attributes, outputs


def _attribute_key(stated: Attr) -> Hashable:
    if stated.type != AttributeType.TENSOR:
        return stated.name, repr(stated.value)  # Unlike ==, repr tells 0.0 from -0.0.
    tensor = stated.value
    data = tuple(tensor.string_data()) if tensor.dtype == DataType.STRING else tensor.tobytes()
    return stated.name, tensor.dtype, tensor.shape.numpy(), data
