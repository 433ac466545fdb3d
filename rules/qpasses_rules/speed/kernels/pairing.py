"""Pair uint8 activations with the quickest type of weight that keeps them accurate."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np
from onnx_ir import Value

from qpasses.analysis.layers import weight_position
from qpasses.analysis.sampling import activations
from qpasses.analysis.saturation import TOLERANCE, Product, exposed_weights, products
from qpasses.analysis.units import quantizer
from qpasses.graph.operators import operand, operator, producer
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.rewrite import EXACT, Array, Const, Dequantized, Editor, graph_pass
from qpasses_rules.quantization.recoding import Conversion, node_order, recode
from qpasses_rules.quantization.regions import Region, region_at
from qpasses_rules.quantization.signedness import FLIP, FLIP_WITH_BRIDGES, INT8, UINT8
from qpasses_rules.speed.codes.movement import REARRANGING
from qpasses_rules.speed.units.weights import LARGE

_NOTICEABLE = TOLERANCE / 10
_DECIDED = "qpasses.decided"
_TAKE_SCALES_AS_POSITIVE = ("Clip", "GlobalAveragePool", "MaxPool", "Relu", "Softmax")
"""onnxruntime fuses these with the quantizer that follows, in ways that a negative scale breaks."""


@graph_pass(numerics=EXACT, survey=lambda model: exposed_weights(model.graph))
def choose_weight_signedness(editor: Editor, exposed_before: Counter[str | None]) -> None:
    """Store a weight as int8 for speed, or as uint8 where int8 would saturate enough to matter.

    uint8 x int8 is the quick kernel, but on AVX2 without VNNI it adds pairs of products in 16
    bits. The loss is worked out from the weights and samples, whatever the processor here. A layer
    that was on that kernel in the original keeps its weight.

    Activations that crowd at the top of their range are first mirrored, to `255 - code` under the
    negated scale. They stand for the same numbers, and are then too small to saturate.
    """
    everything = products(editor.model.graph)
    undecided = list(
        _undecided(editor, everything, exposed_weights(editor.model.graph) - exposed_before)
    )
    if not undecided:
        return
    suspects = [one for one in undecided if one.worst_case > _tolerance(editor, one)]
    seen = activations(editor.model, suspects, editor.options, editor.runtime)
    errors = {one: _error(editor, one, seen.get(one.activation)) for one in undecided}
    for activation in dict.fromkeys(one.activation for one in suspects):
        readers = [one for one in everything if one.activation is activation]
        if activation in seen and max(errors.get(one, 0) for one in readers) > _NOTICEABLE:
            lowered = _mirror(editor, readers, seen[activation])
            errors |= {one: error for one, error in lowered.items() if one in errors}
    _store_weights(editor, errors)


def _undecided(
    editor: Editor, everything: Sequence[Product], newly_exposed: Container[str | None]
) -> Iterator[Product]:
    """Each layer is judged once in a run, since that may take running the model."""
    decided: set[str | None] = editor.model.meta.setdefault(_DECIDED, set())
    for product in everything:
        if product.stored.dtype == INT8:
            is_ours = product.codes.name in newly_exposed
        else:
            is_ours = product.stored.size >= LARGE
        if is_ours and (name := product.layer.node.outputs[0].name) not in decided:
            decided.add(name)
            yield product


def _tolerance(editor: Editor, product: Product) -> float:
    """An integer operator saturates even with onnxruntime's optimizer off, where bits count."""
    is_operator = Dequantized.of(product.layer.weight) is None
    return 0.0 if editor.options.exact and is_operator else TOLERANCE


def _error(editor: Editor, product: Product, samples: Sequence[Array] | None) -> float:
    return product.error(samples) if samples and _tolerance(editor, product) else product.worst_case


def _mirror(
    editor: Editor, readers: Sequence[Product], samples: Sequence[Array]
) -> dict[Product, float]:
    """Mirror the activation if that at least halves the worst error; give the new errors."""
    real = Dequantized.of(operand(readers[0].layer.node))
    region = region_at(real.node, 0) if real else None
    if region is None or not _can_mirror(region, readers):
        return {}
    mirrored = {one: one.error([~sample for sample in samples]) for one in readers}
    if 2 * max(mirrored.values()) > max(one.error(samples) for one in readers):
        return {}
    conversion = Conversion(codes=np.invert, scale=np.negative)
    return mirrored if recode(editor, region, node_order(editor), conversion) else {}


def _can_mirror(region: Region, readers: Sequence[Product]) -> bool:
    """Zero comes out as -0.0, so whatever reads the activation must end in a quantizer."""
    quantizers, layers = region.nodes(*QUANTIZE, *DEQUANTIZE), [one.layer.node for one in readers]
    users = [user for node in region.nodes(*DEQUANTIZE) for user in node.successors()]
    return (
        region.dtype == UINT8
        and len(quantizers) + len(region.nodes(*REARRANGING, "Shape")) == len(region.ties)
        and all(Const.of(operand(node, 1)) for node in quantizers)
        and not any(producer(source, *_TAKE_SCALES_AS_POSITIVE) for source in region.sources())
        and not any(node.outputs[0].is_graph_output() for node in quantizers)
        and all(user in layers or operator(user) == "Add" for user in users)
        and all(quantizer(user.outputs[0]) for user in users)
    )


def _store_weights(editor: Editor, errors: Mapping[Product, float]) -> None:
    by_weight: dict[Value, list[Product]] = defaultdict(list)
    for product in errors:
        by_weight[product.stored.value].append(product)
    order = node_order(editor)
    for readers in by_weight.values():
        saturating = [one for one in readers if errors[one] > _tolerance(editor, one)]
        for product in saturating:
            entry = {"layer": product.layer.name, "error": round(errors[product], 2)}
            editor.history.notes.setdefault("kept_from_saturating", []).append(entry)
        if readers[0].stored.dtype == (UINT8 if saturating else INT8):
            continue
        # Where something else reads the weight as it is, onnxruntime folds the bridge at load.
        if region := _weight_region(readers[0]):
            recode(editor, region, order, FLIP_WITH_BRIDGES if saturating else FLIP)


def _weight_region(product: Product) -> Region | None:
    layer = product.layer
    if layer.node.graph is None:
        return None
    if weight := Dequantized.of(layer.weight):
        return region_at(weight.node, 0)
    return region_at(layer.node, weight_position(layer.node) or 1)
