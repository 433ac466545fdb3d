"""The runtimes that are optional extras, seen from the parent, which never imports them."""

import re
from importlib.util import find_spec

from qpasses.errors import UnverifiedError
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import RunFailure

HALF_PRECISION = {"tract": ("MatMulNBits",), "webgpu": ("Cos", "Sin")}
"""Operators that are only as precise as float16: tract keeps their scales in it, and WGSL allows
an absolute error of 2^-11."""

_DISTRIBUTIONS = {
    "openvino": ("openvino", "openvino"),
    "tract": ("tract", "tract"),
    "opencv": ("cv2", "opencv-python-headless"),
    "webgpu": ("onnxruntime_ep_webgpu", "onnxruntime-ep-webgpu"),
}
"""By runtime: its module, and the package that holds it."""
_SOURCE_LOCATION = re.compile(r"(?:Exception from |Check '[^']*' failed at )?\S+\.[ch]pp:\d+: ")
_TRIVIAL = '<ir_version: 8, opset_import: ["": 13]> g (float[4] x) => (float[4] y) { y = Relu(x) }'


def extra_runtime(name: str) -> Runtime:
    """Make the runtime; raise UnverifiedError if it is not installed."""
    module, package = _DISTRIBUTIONS[name]
    if find_spec(module) is None:
        raise UnverifiedError(f"{name} is not installed; run: pip install {package}")
    return Runtime(name, ["qpasses.runtime.foreign", name])


def check_usable(runtime: Runtime) -> None:
    """Raise UnverifiedError unless the runtime loads a trivial model, so that none is blamed."""
    from onnx.parser import parse_model

    try:
        runtime.run(parse_model(_TRIVIAL).SerializeToString(), [])
    except RunFailure as failure:
        advice = "; without a GPU, install Chromium and a Vulkan loader" * (
            runtime.name == "webgpu"
        )
        raise UnverifiedError(f"{runtime.name} does not start: {reason(failure)}{advice}") from None


def reason(failure: RunFailure) -> str:
    """Give the runtime's own message, less the places in its source."""
    return _SOURCE_LOCATION.sub("", str(failure)).strip()


def refusal(name: str, failure: RunFailure) -> str:
    return (
        f"{name} cannot run the candidate: {reason(failure)}; "
        f"optimize it with --target {name}, and if need be pin its sizes with --input-shape"
    )
