"""Pair uint8 activations with the quickest type of weight that keeps them accurate."""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from onnx_ir import Model, Node, Value

from qpasses.graph.operators import weight_position
from qpasses.rewrite import EXACT, Array, Dequantized, Editor, graph_pass
from qpasses_rules.common.saturation import PROVABLY_SAFE, may_saturate
from qpasses_rules.qdq.recoding import Conversion, node_order, recode
from qpasses_rules.qdq.regions import region_at
from qpasses_rules.qdq.signedness import FLIP, FLIP_WITH_BRIDGES, INT8, UINT8
from qpasses_rules.targets.onnxruntime.analysis.layers import Layer
from qpasses_rules.targets.onnxruntime.analysis.sampling import activations
from qpasses_rules.targets.onnxruntime.analysis.saturation import (
    TOLERANCE,
    Product,
    codes_of,
    exposed_weights,
    mixed_layers,
)
from qpasses_rules.targets.onnxruntime.kernels.mirroring import mirror
from qpasses_rules.targets.onnxruntime.node_units.weights import LARGE

_NOTICEABLE = TOLERANCE / 10


@dataclass
class _Record:
    exposed_as_given: Counter[str | None]
    mixed_as_given: set[str | None]
    """By result, since a weight that is merged with its duplicate loses its name."""
    judged: set[str | None] = field(default_factory=set)
    """The layers' results. Each is judged once in a run, since that may take running the model."""


def _new_record(model: Model) -> _Record:
    mixed = mixed_layers(model.graph)
    exposed = (layer for layer in mixed if exposed_weights([layer]))
    return _Record(exposed_weights(mixed), {layer.node.outputs[0].name for layer in exposed})


@graph_pass(numerics=EXACT, survey=_new_record, options=[PROVABLY_SAFE])
def choose_weight_signedness(editor: Editor, record: _Record) -> None:
    """Store a weight as int8 for speed, or as uint8 where int8 would saturate enough to matter.

    uint8 x int8 is the quick kernel, but on AVX2 without VNNI it adds pairs of products in 16
    bits. The loss is worked out from the weights and samples, whatever the processor here. A layer
    that was on that kernel in the original keeps its weight. An operand that is not stored cannot
    be judged, and becomes uint8. After `quantize`, so does any that some input could saturate.

    Activations that crowd at the top of their range are first mirrored, to `255 - code` under the
    negated scale. They stand for the same numbers, and are then too small to saturate.
    """
    mixed = mixed_layers(editor.model.graph)
    others = (layer for layer in mixed if layer.node.outputs[0].name not in record.mixed_as_given)
    newly_exposed = (exposed_weights(mixed) - record.exposed_as_given) & exposed_weights(others)
    if not may_saturate(editor.options):
        newly_exposed.clear()
    elif PROVABLY_SAFE(editor.options):
        newly_exposed = exposed_weights(mixed)
    everything = []
    for layer in mixed:
        if product := Product.of(layer):
            everything.append(product)
        elif codes_of(layer.weight).name in newly_exposed:
            _flip_weight(editor, layer, node_order(editor), FLIP_WITH_BRIDGES)
    undecided = [product for product in everything if _may_change(product, newly_exposed)]
    if undecided := [product for product in undecided if _result(product) not in record.judged]:
        record.judged.update(map(_result, undecided))
        _store_weights(editor, _errors(editor, undecided, everything))


def _may_change(product: Product, newly_exposed: Container[str | None]) -> bool:
    """An int8 weight that we brought onto the kernel, or a uint8 one that is worth changing."""
    if product.stored.dtype == INT8:
        return product.codes.name in newly_exposed
    return product.stored.size >= LARGE


def _result(product: Product) -> str | None:
    return product.layer.node.outputs[0].name


def _errors(
    editor: Editor, undecided: Sequence[Product], everything: Sequence[Product]
) -> dict[Product, float]:
    """What each layer would lose with an int8 weight, once activations have been mirrored."""
    suspects = [
        product for product in undecided if product.worst_case > _tolerance(editor, product)
    ]
    suspects = [] if PROVABLY_SAFE(editor.options) else suspects
    seen = activations(editor.model, suspects, editor.options, editor.runtime)
    errors = {
        product: _error(editor, product, seen.get(product.activation)) for product in undecided
    }
    for activation in dict.fromkeys(product.activation for product in suspects):
        readers = [product for product in everything if product.activation is activation]
        if activation in seen and max(errors.get(product, 0) for product in readers) > _NOTICEABLE:
            lowered = mirror(editor, readers, seen[activation])
            errors |= {product: error for product, error in lowered.items() if product in errors}
    return errors


def _tolerance(editor: Editor, product: Product) -> float:
    """An integer operator saturates even with onnxruntime's optimizer off, where bits count."""
    if not may_saturate(editor.options):
        return inf
    is_operator = Dequantized.of(product.layer.weight) is None
    is_strict = PROVABLY_SAFE(editor.options) or (editor.options.exact and is_operator)
    return 0.0 if is_strict else TOLERANCE


def _error(editor: Editor, product: Product, samples: Sequence[Array] | None) -> float:
    return product.error(samples) if samples and _tolerance(editor, product) else product.worst_case


def _store_weights(editor: Editor, errors: Mapping[Product, float]) -> None:
    by_weight: dict[Value, list[Product]] = defaultdict(list)
    for product in errors:
        by_weight[product.stored.value].append(product)
    order = node_order(editor)
    for readers in by_weight.values():
        saturating = [
            product for product in readers if errors[product] > _tolerance(editor, product)
        ]
        for product in saturating:
            entry = {"layer": product.layer.name, "error": round(errors[product], 2)}
            editor.history.notes.setdefault("kept_from_saturating", []).append(entry)
        if readers[0].stored.dtype == (UINT8 if saturating else INT8):
            continue
        # Where something else reads the weight as it is, onnxruntime folds the bridge at load.
        _flip_weight(editor, readers[0].layer, order, FLIP_WITH_BRIDGES if saturating else FLIP)


def _flip_weight(editor: Editor, layer: Layer, order: Mapping[Node, int], flip: Conversion) -> None:
    if layer.node.graph is None:
        return
    weight, position = Dequantized.of(layer.weight), weight_position(layer.node) or 1
    if region := region_at(weight.node, 0) if weight else region_at(layer.node, position):
        recode(editor, region, order, flip)
