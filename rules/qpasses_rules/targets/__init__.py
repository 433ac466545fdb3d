"""The built-in targets. The `qpasses.rules` entry point names this module.

Rules that it exports beside them run under every target.
"""

from qpasses_rules.float8.matmuls import float8_dynamic_matmul, float8_matmul
from qpasses_rules.targets.generic import GENERIC
from qpasses_rules.targets.integer import INTEGER
from qpasses_rules.targets.migraphx import MIGRAPHX
from qpasses_rules.targets.onnxruntime import ONNXRUNTIME
from qpasses_rules.targets.onnxruntime.analysis.census import LAYER_CENSUS
from qpasses_rules.targets.onnxruntime_arm import ONNXRUNTIME_ARM
from qpasses_rules.targets.opencv import OPENCV
from qpasses_rules.targets.openvino import OPENVINO
from qpasses_rules.targets.planners import PLANNERS
from qpasses_rules.targets.portable import ARITHMETIC, QDQ, STANDARD
from qpasses_rules.targets.tensorrt import TENSORRT
from qpasses_rules.targets.tract import TRACT
from qpasses_rules.targets.webgpu import WEBGPU

__all__ = [
    "ARITHMETIC",
    "GENERIC",
    "INTEGER",
    "LAYER_CENSUS",
    "MIGRAPHX",
    "ONNXRUNTIME",
    "ONNXRUNTIME_ARM",
    "OPENCV",
    "OPENVINO",
    "PLANNERS",
    "QDQ",
    "STANDARD",
    "TENSORRT",
    "TRACT",
    "WEBGPU",
    "float8_dynamic_matmul",
    "float8_matmul",
]
