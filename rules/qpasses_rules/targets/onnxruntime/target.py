"""The target for speed on onnxruntime."""

from qpasses.rewrite import Target, steps_in
from qpasses_rules.lowering import LOWERINGS
from qpasses_rules.qdq import pairs
from qpasses_rules.simplify import CLEAN_UP, one_position
from qpasses_rules.targets.onnxruntime.codes import clamps, embeddings, movement, tables
from qpasses_rules.targets.onnxruntime.decoders import (
    cached_attention,
    groups,
    head,
    merging,
    rotary,
)
from qpasses_rules.targets.onnxruntime.floats import (
    activations,
    attention,
    normalization,
    residuals,
    scalings,
)
from qpasses_rules.targets.onnxruntime.floats.softmax import fuse_softmax, softmax_in_place
from qpasses_rules.targets.onnxruntime.kernels import (
    convolutions,
    factors,
    layout,
    pairing,
    projections,
    subpixel,
    unfused,
)
from qpasses_rules.targets.onnxruntime.legality import no_cpu_kernel
from qpasses_rules.targets.onnxruntime.node_units import (
    blocking,
    completion,
    depthwise,
    scales,
    softmax,
    weights,
)
from qpasses_rules.targets.onnxruntime.node_units.unsigned import activations_to_uint8
from qpasses_rules.targets.onnxruntime.padding.packing import pack_tokens

# A stage trusts that those before it have done all they can: a table is made only of what did not
# cancel, and a layer counts as unfused only once its node unit has been completed.
ONNXRUNTIME = Target(
    "onnxruntime",
    "fastest on onnxruntime's CPU provider",
    stages=[
        # A tied head goes first, while its scale still shows whether onnxruntime would fuse it.
        (softmax_in_place, fuse_softmax, *CLEAN_UP, *LOWERINGS, *steps_in(head)),
        (
            *steps_in(one_position, subpixel, pairs, embeddings, movement, clamps),
            scales.batch_norm_into_quantized_layer,
            scales.arithmetic_into_quantized_layer,
            weights.widen_weight_at_load,
            activations_to_uint8,
            *CLEAN_UP,
        ),
        steps_in(tables),
        (*steps_in(completion, depthwise, softmax), blocking.part_unsound_unit),
        (*steps_in(rotary, cached_attention), *CLEAN_UP),
        (
            *steps_in(unfused),
            scales.factor_into_dequantize,
            *steps_in(projections, factors, convolutions, layout),
            *steps_in(groups, merging),
            *steps_in(attention, normalization, activations, residuals, scalings),
            *CLEAN_UP,
        ),
        (weights.dequantize_weight_at_load, *steps_in(pairing), blocking.part_new_hazards),
        [weights.unpack_weight_from_bytes],
        [pack_tokens],
    ],
    objections=[no_cpu_kernel],
    check_deployed=True,
)
