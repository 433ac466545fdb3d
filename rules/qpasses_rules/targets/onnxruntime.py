"""The target for speed on onnxruntime."""

from qpasses.rewrite import Target, steps_in
from qpasses_rules.fusion import FUSION
from qpasses_rules.quantization.signedness import activations_to_uint8
from qpasses_rules.speed import clamps, movement, pairs, tables, units
from qpasses_rules.targets.generic import CLEAN_UP

ONNXRUNTIME = Target(
    "onnxruntime",
    "fastest on onnxruntime's CPU provider",
    stages=[
        CLEAN_UP,
        (*steps_in(pairs, movement, clamps), activations_to_uint8),
        (*steps_in(tables, units),),
        (*CLEAN_UP, *FUSION),
    ],
    check_deployed=True,
)
