"""The built-in targets. The `qpasses.rules` entry point names this module.

Rules that it exports beside them run under every target.
"""

from qpasses.rewrite.library import Deferred
from qpasses_rules.common.options import QLINEAR
from qpasses_rules.float8.matmuls import float8_dynamic_matmul, float8_matmul
from qpasses_rules.targets.generic import GENERIC
from qpasses_rules.targets.onnxruntime.analysis.census import LAYER_CENSUS

__all__ = ["GENERIC", "LAYER_CENSUS", "QLINEAR", "float8_dynamic_matmul", "float8_matmul"]

DEFERRED = Deferred({
    f"{__name__}.integer": ["integer"],
    f"{__name__}.migraphx": ["migraphx"],
    f"{__name__}.onnxruntime.target": ["onnxruntime"],
    f"{__name__}.onnxruntime_arm": ["onnxruntime-arm"],
    f"{__name__}.opencv": ["opencv"],
    f"{__name__}.openvino": ["openvino"],
    f"{__name__}.portable": ["arithmetic", "qdq", "standard"],
    f"{__name__}.tensorrt": ["tensorrt"],
    f"{__name__}.tract": ["tract"],
    f"{__name__}.webgpu": ["webgpu"],
    "qpasses_rules.quantize": [],
    f"{__name__}.narrowings": [],
    f"{__name__}.planners": [],
})  # fmt: skip
