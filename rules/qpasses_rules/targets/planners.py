"""The targets that `quantize` can write for."""

from qpasses.quantization.problem import Planners
from qpasses_rules.targets.integer.costs import INTEGER_PLANNER
from qpasses_rules.targets.onnxruntime.costs import ONNXRUNTIME_PLANNER
from qpasses_rules.targets.openvino.costs import OPENVINO_PLANNER
from qpasses_rules.targets.portable.costs import QDQ_PLANNER, WEIGHTS_PLANNER
from qpasses_rules.targets.tensorrt.costs import TENSORRT_PLANNER
from qpasses_rules.targets.webgpu.costs import WEBGPU_PLANNER

PLANNERS = Planners(
    [
        INTEGER_PLANNER,
        ONNXRUNTIME_PLANNER,
        OPENVINO_PLANNER,
        QDQ_PLANNER,
        TENSORRT_PLANNER,
        WEBGPU_PLANNER,
        WEIGHTS_PLANNER,
    ]
)
