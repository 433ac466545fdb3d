"""Compute now what depends on constants alone."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from onnx_ir import DataType, Node, Value

from qpasses.graph.constants import is_constant
from qpasses.graph.operators import RANDOM, signature_of
from qpasses.graph.structure import subgraphs, use_count
from qpasses.rewrite import EXACT, ROUNDING, Array, Builder, Const, Editor, graph_pass
from qpasses_rules.common.running import compute
from qpasses_rules.simplify.evaluation import MOVEMENT, evaluate
from qpasses_rules.simplify.growth import (
    Allowance,
    freed_bytes,
    result_bytes,
    spreads_codes,
    widens_codes,
)

_NEVER = RANDOM | {"Constant", "DequantizeLinear", "Identity"}
_HALVES = (DataType.FLOAT16, DataType.BFLOAT16)
_FAILED = "qpasses.fold_failed"


@graph_pass(numerics=EXACT)
def fold_constants(editor: Editor) -> None:
    """Replace a node whose inputs are all constant by its result.

    numpy moves the data and does the arithmetic that has one right answer; onnxruntime does the
    rest, so that the rounding is its own. Random operators stay, a quantized weight is never
    widened, and a fold may add at most 16 KiB to the file, and all of them together 64 KiB.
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
    allowance = Allowance(editor.model)
    pending: Iterable[Node] = editor.nodes()
    while pending:
        seen, for_runtime = len(editor.disturbed), []
        for node in pending:
            if node.graph is None:
                continue
            editor.refresh(node)
            if not (_may_fold(editor, node) and wanted(node) and _fits(editor, node, allowance)):
                continue
            if (results := evaluate(node)) is None:
                for_runtime.append(node)
            else:
                _replace(editor, node, results)
        if for_runtime:
            _fold_on_runtime(editor, _with_half_chains(editor, for_runtime, allowance))
        pending = dict.fromkeys(editor.disturbed[seen:])


def _may_fold(editor: Editor, node: Node) -> bool:
    reads_constants = all(value is None or is_constant(value) for value in node.inputs)
    return reads_constants and _is_computable(editor, node) and not widens_codes(node)


def _is_computable(editor: Editor, node: Node) -> bool:
    if node.domain or node.op_type in _NEVER or signature_of(node) is None or subgraphs(node):
        return False
    return bool(node.inputs) and not editor.is_kept(node) and not node.meta.get(_FAILED)


def _fits(editor: Editor, node: Node, allowance: Allowance) -> bool:
    size, freed = result_bytes(node), freed_bytes(node, partial(_may_fold, editor))
    return not spreads_codes(node, size, freed) and allowance.grants(size - freed)


def _fold_on_runtime(editor: Editor, nodes: Sequence[Node]) -> None:
    for node, results in zip(nodes, compute(nodes, editor.runtime), strict=True):
        node.meta[_FAILED] = results is None
        if results is not None and node.graph is not None:
            _replace(editor, node, results)


def _with_half_chains(editor: Editor, nodes: list[Node], allowance: Allowance) -> list[Node]:
    """Add to the nodes the small 16-bit arithmetic that needs only them and constants."""
    chained = dict.fromkeys(filter(_computes_halves, nodes))
    for node in editor.nodes() if chained else ():
        sources = [
            value.producer() for value in node.inputs if value is not None and not Const.of(value)
        ]
        follows = (
            sources and all(source in chained for source in sources) and _computes_halves(node)
        )
        if follows and _is_computable(editor, node) and allowance.grants(result_bytes(node)):
            chained[node] = None
    return list(dict.fromkeys([*nodes, *chained]))


def _replace(editor: Editor, node: Node, results: Sequence[Array]) -> None:
    def constants(b: Builder) -> list[Value | None]:
        pairs = zip(node.outputs, results, strict=True)
        return [b.constant(array, old.dtype) if use_count(old) else None for old, array in pairs]

    if not editor.rewrite(node, constants):
        node.meta[_FAILED] = True


def _computes_halves(node: Node) -> bool:
    return node.op_type not in MOVEMENT and node.outputs[0].dtype in _HALVES
