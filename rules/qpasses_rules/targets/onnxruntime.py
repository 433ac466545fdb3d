"""The target for speed on onnxruntime."""

from qpasses.rewrite import Target, steps_in
from qpasses_rules.speed import movement
from qpasses_rules.targets.generic import CLEAN_UP

ONNXRUNTIME = Target(
    "onnxruntime",
    "fastest on onnxruntime's CPU provider",
    stages=[(*CLEAN_UP, *steps_in(movement))],
)
