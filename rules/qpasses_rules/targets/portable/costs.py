"""Q/DQ forms, for any runtime that fuses them; and weights alone, for those that gain nothing."""

from dataclasses import replace

from onnx_ir import Model

from qpasses.base.options import Options
from qpasses.quantization.problem import Observations, Problem, Tap
from qpasses_rules import quantize
from qpasses_rules.quantize.conditioning import Conditioning
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.matmuls import WEIGHTS
from qpasses_rules.quantize.planner import MachinePlanner
from qpasses_rules.quantize.schemes import StaticQDQ
from qpasses_rules.targets.onnxruntime.costs import RATES
from qpasses_rules.targets.webgpu.costs import WEBGPU_PLANNER

QDQ_PLANNER = MachinePlanner(
    ["qdq", "standard"],
    Machine(
        RATES,  # Those of the runtime are not known.
        [StaticQDQ(kind, saturates=True) for kind in Conditioning],
        quantize.QDQ_RULES,
        widens_halves=True,
    ),
)


class _ForSizeOnRequest(MachinePlanner):
    """Leaves the model in float unless `--weights` asks for a smaller one."""

    def taps(self, model: Model, options: Options) -> list[Tap]:
        return super().taps(model, options) if WEIGHTS(options) else []

    def problem(self, model: Model, options: Options, seen: Observations) -> Problem:
        return super().problem(model, options, seen) if WEIGHTS(options) else Problem([])


# Between Q/DQ nodes their layers take from 4% to 50% longer than in float.
WEIGHTS_PLANNER = _ForSizeOnRequest(
    ["opencv", "tract"], replace(WEBGPU_PLANNER.machine, widens_halves=True)
)
