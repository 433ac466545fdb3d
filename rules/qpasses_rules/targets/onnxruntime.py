"""The target for speed on onnxruntime."""

from qpasses.rewrite import Target, steps_in
from qpasses_rules.lowering import LOWERINGS
from qpasses_rules.quantization import pairs
from qpasses_rules.quantization.signedness import activations_to_uint8
from qpasses_rules.speed.codes import clamps, embeddings, movement, tables
from qpasses_rules.speed.floats import activations, attention, normalization, residuals
from qpasses_rules.speed.kernels import convolutions, layout, pairing, projections, stranded
from qpasses_rules.speed.units import completion, depthwise, parting, scales, softmax, weights
from qpasses_rules.targets.cpu_kernels import no_cpu_kernel
from qpasses_rules.targets.generic import CLEAN_UP

# A stage trusts that those before it have done all they can: a table is made only of what did not
# cancel, and a layer counts as stranded in float only once its unit has been completed.
ONNXRUNTIME = Target(
    "onnxruntime",
    "fastest on onnxruntime's CPU provider",
    stages=[
        (*CLEAN_UP, *LOWERINGS),
        (
            *steps_in(pairs, embeddings, movement, clamps),
            scales.batch_norm_into_quantized_layer,
            scales.arithmetic_into_quantized_layer,
            weights.widen_weight_at_load,
            activations_to_uint8,
            *CLEAN_UP,
        ),
        steps_in(tables),
        (*steps_in(completion, depthwise, softmax), parting.part_unsound_unit),
        (
            *steps_in(stranded),
            scales.factor_into_dequantize,
            *steps_in(projections, convolutions, layout),
            *steps_in(attention, normalization, activations, residuals),
            *CLEAN_UP,
        ),
        (weights.dequantize_weight_at_load, *steps_in(pairing), parting.part_new_hazards),
        [weights.unpack_weight_from_bytes],
    ],
    objections=[no_cpu_kernel],
    check_deployed=True,
)
