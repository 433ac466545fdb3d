"""Targets that name a subset of ai.onnx rather than a runtime."""

from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.rewrite import Target, steps_in
from qpasses_rules.lowering import quantizers
from qpasses_rules.targets.generic import CLEAN_UP
from qpasses_rules.targets.objections import standard_only, without

ARITHMETIC = Target(
    "arithmetic",
    "ai.onnx with no quantization operator; weights stay 8-bit in the file",
    stages=[(*steps_in(quantizers), *CLEAN_UP)],
    objections=[standard_only, without(*QUANTIZE, *DEQUANTIZE, reason="is a quantizer")],
)
