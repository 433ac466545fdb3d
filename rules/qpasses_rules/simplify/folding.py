"""Compute now what depends on constants alone."""

from collections.abc import Callable, Iterable, Sequence
from math import ceil, prod

from onnx_ir import DataType, Node, Value

from qpasses.graph.constants import is_constant
from qpasses.graph.operators import RANDOM, operand, signature_of
from qpasses.graph.sizes import static_dims
from qpasses.graph.structure import subgraphs, use_count
from qpasses.rewrite import EXACT, ROUNDING, Array, Builder, Const, Editor, graph_pass
from qpasses_rules.common.running import compute
from qpasses_rules.simplify.evaluation import MOVEMENT, evaluate
from qpasses_rules.simplify.growth import GROWTH_ALLOWANCE, holds_codes

_NEVER = RANDOM | {"Constant", "DequantizeLinear", "Identity"}
_HALVES = (DataType.FLOAT16, DataType.BFLOAT16)
_UNRUNNABLE = "qpasses.unrunnable"


@graph_pass(numerics=EXACT)
def fold_constants(editor: Editor) -> None:
    """Replace a node whose inputs are all constant by its result.

    numpy moves the data and does the arithmetic that has one right answer; onnxruntime does the
    rest, so that the rounding is its own. Random operators stay, a quantized weight is never
    widened, and a fold may add at most 16 KiB to the file.
    """
    _fold(editor, lambda node: not _computes_halves(node))


@graph_pass(numerics=ROUNDING)
def fold_half_precision_constants(editor: Editor) -> None:
    """Fold constant arithmetic in 16-bit floats.

    onnxruntime carries float32 from one such operator to the next, where a constant is rounded.
    So a chain of them is computed in one go, and rounded only at its end.
    """
    _fold(editor, _computes_halves)


def _fold(editor: Editor, wanted: Callable[[Node], bool]) -> None:
    pending: Iterable[Node] = editor.nodes()
    while pending:
        seen = len(editor.disturbed)
        if waiting := [node for node in pending if _fold_or_defer(editor, node, wanted)]:
            _fold_on_runtime(editor, _with_half_chains(editor, waiting))
        pending = dict.fromkeys(editor.disturbed[seen:])


def _fold_on_runtime(editor: Editor, nodes: Sequence[Node]) -> None:
    for node, results in zip(nodes, compute(nodes, editor.runtime), strict=True):
        node.meta[_UNRUNNABLE] = results is None
        if results is not None and node.graph is not None:
            _replace(editor, node, results)


def _fold_or_defer(editor: Editor, node: Node, wanted: Callable[[Node], bool]) -> bool:
    """Fold the node if numpy can; say whether it is one for the runtime."""
    if node.graph is None:
        return False
    editor.refresh(node)
    if not _reads_only_constants(node) or editor.is_kept(node) or not _is_deterministic(node):
        return False
    if not wanted(node) or _widens_codes(node) or not _is_affordable(node):
        return False
    if any(map(_is_uncopyable_output, node.outputs)):
        return False
    operands = [constant for value in node.inputs if (constant := Const.of(value))]
    if (results := evaluate(node, operands)) is None:
        return not node.meta.get(_UNRUNNABLE)
    _replace(editor, node, results)
    return False


def _with_half_chains(editor: Editor, nodes: list[Node]) -> list[Node]:
    """The nodes, and the small 16-bit arithmetic that needs only their results and constants."""
    chained = dict.fromkeys(filter(_computes_halves, nodes))
    for node in editor.nodes() if chained else ():
        sources = [one.producer() for one in node.inputs if one is not None and not Const.of(one)]
        if sources and all(one in chained for one in sources) and _computes_halves(node):
            sizes = [_result_bytes(node, value) for value in node.outputs]
            is_small = all(size is not None and size <= GROWTH_ALLOWANCE for size in sizes)
            if is_small and _is_deterministic(node) and not editor.is_kept(node):
                chained[node] = None
    return list(dict.fromkeys([*nodes, *chained]))


def _replace(editor: Editor, node: Node, results: Sequence[Array]) -> None:
    def constants(b: Builder) -> list[Value | None]:
        pairs = zip(node.outputs, results, strict=True)
        return [b.constant(array, old.dtype) if use_count(old) else None for old, array in pairs]

    if not editor.rewrite(node, constants):
        node.meta[_UNRUNNABLE] = True


def _reads_only_constants(node: Node) -> bool:
    return all(value is None or is_constant(value) for value in node.inputs)


def _is_deterministic(node: Node) -> bool:
    standard = not node.domain and signature_of(node) is not None
    return standard and bool(node.inputs) and node.op_type not in _NEVER and not subgraphs(node)


def _computes_halves(node: Node) -> bool:
    return node.op_type not in MOVEMENT and node.outputs[0].dtype in _HALVES


def _is_uncopyable_output(value: Value) -> bool:
    """A constant output needs an Identity, which onnxruntime lacks for the narrowest types."""
    if not value.is_graph_output() or value.dtype in (None, DataType.STRING):
        return False
    assert value.dtype is not None
    return value.dtype.bitwidth < 8 or value.dtype == DataType.FLOAT8E8M0


def _widens_codes(node: Node) -> bool:
    source, result = operand(node), node.outputs[0].dtype
    if not holds_codes(source) or source.dtype is None or result in (None, source.dtype):
        return False
    assert result is not None
    if source.dtype == DataType.INT32 or result == DataType.STRING:
        return not result.is_integer()
    return result.bitwidth > source.dtype.bitwidth


def _is_affordable(node: Node) -> bool:
    """Judged from the inferred shapes, before anything is read or allocated."""
    sizes = [_result_bytes(node, value) for value in node.outputs]
    known = [size for size in sizes if size is not None]
    if len(known) < len(sizes):
        return False
    freed = sum(_bytes_freed(node, value) for value in set(node.inputs) if value is not None)
    return sum(known) <= freed + GROWTH_ALLOWANCE and not _unpacks(node, sum(known), freed)


def _unpacks(node: Node, size: int, freed: float) -> bool:
    """Whether the node spreads out packed codes or blocked scales, however few they are."""
    source = Const.of(operand(node))
    assert source is not None
    if node.op_type == "Gather" and source.dtype.is_floating_point():
        return size > source.tensor.nbytes
    return holds_codes(source.value) and source.dtype != DataType.INT32 and size > max(freed, 1)


def _result_bytes(node: Node, value: Value) -> int | None:
    if not value.name or value.dtype is None or value.dtype == DataType.STRING:
        return None
    shape = static_dims(value)
    if node.op_type == "NonZero" and (source := static_dims(operand(node))):
        shape = (len(source), prod(source))
    if shape is None or min(shape, default=0) < 0:
        return None
    return ceil(prod(shape) * value.dtype.itemsize)


def _bytes_freed(node: Node, value: Value) -> float:
    """The node's share of a constant that will go once all of its readers have been folded."""
    constant = Const.of(value)
    if constant is None or constant.dtype == DataType.STRING or value.is_graph_output():
        return 0
    if constant.size == 1:
        return constant.tensor.nbytes / use_count(value)
    readers = value.consumers()
    alike = all(one.op_type == node.op_type and _reads_only_constants(one) for one in readers)
    return constant.tensor.nbytes / len(readers) if alike else 0
