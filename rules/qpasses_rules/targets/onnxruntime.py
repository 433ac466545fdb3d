"""The target for speed on onnxruntime."""

from qpasses.rewrite import Target, steps_in
from qpasses_rules.fusion import FUSION
from qpasses_rules.quantization.signedness import activations_to_uint8
from qpasses_rules.speed import movement, units
from qpasses_rules.targets.generic import CLEAN_UP

ONNXRUNTIME = Target(
    "onnxruntime",
    "fastest on onnxruntime's CPU provider",
    stages=[
        (*CLEAN_UP, activations_to_uint8),
        (*CLEAN_UP, *steps_in(movement, units)),
        (*CLEAN_UP, *FUSION),
    ],
    check_deployed=True,
)
