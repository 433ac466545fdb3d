"""The target for hardware and simulators that have no float between layers."""

from qpasses.rewrite import Target, steps_in
from qpasses_rules.integer import layers, pooling, rescaling, saturation
from qpasses_rules.integer.legality import no_float_between_quantizers, no_mixed_signedness
from qpasses_rules.lowering import functions, fusions, imports, in_qdq, qlinear, quantizers
from qpasses_rules.qdq import pairs
from qpasses_rules.simplify import CLEAN_UP
from qpasses_rules.targets.onnxruntime.codes import movement, tables
from qpasses_rules.targets.shared.objections import standard_only, without

_TO_QDQ = (
    functions.inline_illegal_calls,
    quantizers.standardize_quantizer,
    in_qdq.qlinear_conv_in_qdq,
    in_qdq.qlinear_matmul_in_qdq,
    in_qdq.qgemm_in_qdq,
    in_qdq.matmul_integer_to_float_in_qdq,
    fusions.lower_fused_conv,
    fusions.lower_fused_gemm,
    fusions.lower_fused_matmul,
    *steps_in(qlinear),
)

_ONTO_CODES = steps_in(pairs, movement)

INTEGER = Target(
    "integer",
    "integer layers with fixed-point requantization between them",
    stages=[
        (*_TO_QDQ, *CLEAN_UP, *_ONTO_CODES),
        (*steps_in(layers, pooling, rescaling, saturation), *CLEAN_UP, *_ONTO_CODES),
        (tables.tabulate_elementwise, imports.drop_unused_imports),
    ],
    objections=[
        without("DynamicQuantizeLinear", reason="works out a float scale at run time"),
        without("QLinearConv", "QLinearMatMul", reason="rescales in float"),
        standard_only,
        no_float_between_quantizers,
        no_mixed_signedness,
    ],
)
