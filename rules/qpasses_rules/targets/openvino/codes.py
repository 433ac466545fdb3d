"""Operators that OpenVINO moves onto the codes before them, and then gets wrong."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.clamps import clamp_bounds
from qpasses.graph.operators import attribute, definition, integers, operand, operator, producer
from qpasses.graph.quantization import DEQUANTIZE
from qpasses.graph.sizes import rank
from qpasses.ops import Trait
from qpasses.rewrite import EXACT, Builder, Const, Dequantized, any_of, lowering, require
from qpasses_rules.targets.shared.barriers import behind_barriers
from qpasses_rules.targets.shared.conditions import (
    ARITHMETIC,
    has_computed_parameters,
    has_zero_point,
    reached,
    readers,
)

REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
NORMALIZATIONS = ("LayerNormalization", "Sub")
_USES_OF_ONE_PAIR = 2
_NEGLIGIBLE_EPSILON = 1e-10
"""Beside the variance of values around 0.001, it is lost in rounding."""
_BYTES = (DataType.INT8, DataType.UINT8)
_RUN_ON_CODES = frozenset({
    "AveragePool", "Clip", "GlobalAveragePool", "GlobalMaxPool", "Identity", "MaxPool", "ReduceMax",
    "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Resize",
})  # fmt: skip
"""It dequantizes after these, as after whatever only moves data."""


def code_sources(value: Value) -> list[Node]:
    """List the nodes that make floats of 8-bit codes, of those that may be moved past the value."""
    sources, values = [], [value]
    for node in filter(None, map(Value.producer, values)):
        kind = operator(node)
        if kind in (*DEQUANTIZE, "Cast") and operand(node).dtype in _BYTES:
            sources += [] if has_computed_parameters(node) else [node]
        elif kind in ARITHMETIC:
            others = [x for x in node.inputs if x and not Const.of(x)]
            values += others if len(others) == 1 else []
        elif kind in _RUN_ON_CODES or definition(node).has(Trait.MOVES_DATA):
            data = node.inputs if kind == "Concat" else node.inputs[:1]
            values += [x for x in data if x and x not in values]
    return sources


def pads_asymmetric_codes(pad: Node) -> bool:
    """It changes the zero point in place, and pads with 0 where a size is free."""
    source = _activation(pad)
    return bool(source and has_zero_point(source.node)) and attribute(pad, "mode") == "constant"


def averages_padded_codes(pool: Node) -> bool:
    pads = any(attribute(pool, "pads", ())) or attribute(pool, "auto_pad").startswith("SAME")
    source = _activation(pool)
    counted = pads and attribute(pool, "count_include_pad")
    return bool(counted and source and has_zero_point(source.node))


def reduces_with_shared_zero_point(reduction: Node) -> bool:
    """It changes the zero point in place, for every quantizer that reads it."""
    source = _activation(reduction)
    if source is None or source.params.zero_point is None or not has_zero_point(source.node):
        return False
    return len(source.params.zero_point.uses()) > _USES_OF_ONE_PAIR


def follows_a_float_extreme(quantize: Node) -> bool:
    """Fused into ReduceMax or ReduceMin, it has the extreme rounded to a whole number first."""
    reduction = producer(operand(quantize), "ReduceMax", "ReduceMin")
    return bool(reduction and not _activation(reduction) and has_zero_point(quantize))


def sums_across_rows(reduction: Node) -> bool:
    """Its sums of codes are wrong along the middle axis of three, as in pooling over tokens."""
    is_middle = rank(operand(reduction)) == 3 and integers(reduction, "axes") in ([1], [-2])
    return is_middle and bool(_activation(reduction))


def clips_away_from_zero(clip: Node) -> bool:
    low, high = clamp_bounds(clip) or (0, 0)
    return bool(_activation(clip)) and not low <= 0 <= high


def multiplies_a_vector_of_codes(matmul: Node) -> bool:
    return bool(_activation(matmul)) and rank(operand(matmul)) == 1


def normalizes_codes(norm: Node) -> bool:
    """It divides their scale out, even of a residual sum, and does not adjust epsilon."""
    residual = producer(x := operand(norm), "Add")
    terms = filter(None, residual.inputs) if residual else [x]
    return _epsilon(norm) > _NEGLIGIBLE_EPSILON and any(map(code_sources, terms))


def _epsilon(norm: Node) -> float:
    """Give that of a LayerNormalization, or of the spelled-out one that a Sub begins; else 0."""
    if norm.op_type != "Sub":
        return float(attribute(norm, "epsilon"))
    mean = producer(operand(norm, 1), "ReduceMean")
    if not mean or operand(mean) is not operand(norm):
        return 0
    sums = (
        add for add in reached(norm, ("Mul", "Pow", "ReduceMean"), "Add") if readers(add, "Sqrt")
    )
    constants = filter(None, (Const.of(x) for add in sums for x in add.inputs))
    return max((float(constant.array.max()) for constant in constants), default=0)


@lowering(any_of("AveragePool", "Clip", "MatMul", "Pad", *REDUCTIONS), numerics=EXACT)
def shield_dequantized(b: Builder) -> Sequence[Value]:
    """Read a dequantized activation through `Max(-inf, x)`, so that the operator stays in float."""
    require(_activation(b.root), "the input is not a dequantized activation")
    return behind_barriers(b)


@lowering(any_of(*NORMALIZATIONS), numerics=EXACT)
def shield_normalization(b: Builder, x: Value) -> Sequence[Value]:
    """Normalize behind `Max(-inf, x)`, so that epsilon is added to the variance of real values."""
    require(normalizes_codes(b.root), "it reads no codes, or its epsilon is negligible")
    if b.root.op_type == "Sub" and (mean := producer(operand(b.root, 1), "ReduceMean")):
        shielded = b.Max(-np.inf, x)  # With one input for both, they are still fused.
        return [b.Sub(shielded, b.like(mean, shielded, *mean.inputs[1:]))]
    return behind_barriers(b)


def _activation(node: Node) -> Dequantized | None:
    source = Dequantized.of(operand(node))
    return source if source and not Const.of(source.codes) else None
