"""Targets that name a subset of ai.onnx rather than a runtime."""

from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.rewrite import EXACT, Target, steps_in
from qpasses_rules.lowering import LOWERINGS, QDQ_LOWERINGS, preferring, quantizers
from qpasses_rules.lowering.imports import drop_unused_imports
from qpasses_rules.qdq.zero_points import drop_default_zero_points
from qpasses_rules.simplify import CLEAN_UP
from qpasses_rules.targets.onnxruntime.vetoes import invites_lossy_fusion
from qpasses_rules.targets.portable import qoperator
from qpasses_rules.targets.shared.objections import no_integer_products, standard_only, without

# Lowered models are full of bare rounding, where one changed bit can grow into a changed answer.
_EXACT_CLEAN_UP = (*(step for step in CLEAN_UP if step.numerics == EXACT), drop_unused_imports)

_QUANTIZERS = (*QUANTIZE, *DEQUANTIZE, "DynamicQuantizeLinear", "DequantizePacked")

STANDARD = Target(
    "standard",
    "ai.onnx operators only; integer arithmetic is kept",
    stages=[(*CLEAN_UP, drop_unused_imports, *LOWERINGS, *steps_in(qoperator))],
    objections=[standard_only],
    vetoes=[invites_lossy_fusion],
)

QDQ = Target(
    "qdq",
    "ai.onnx only; float operators between QuantizeLinear and DequantizeLinear",
    stages=[(*CLEAN_UP, drop_unused_imports, *QDQ_LOWERINGS, drop_default_zero_points)],
    objections=[standard_only, no_integer_products],
    vetoes=[invites_lossy_fusion],
)

ARITHMETIC = Target(
    "arithmetic",
    "ai.onnx with no quantization operator; weights stay 8-bit in the file",
    stages=[
        (*_EXACT_CLEAN_UP, *preferring(quantizers.lower_quantize, quantizers.lower_dequantize))
    ],
    objections=[
        standard_only,
        no_integer_products,
        without(*_QUANTIZERS, reason="is a quantizer"),
    ],
)
