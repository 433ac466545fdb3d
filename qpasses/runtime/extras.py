"""The runtimes that are optional extras, seen from the parent, which never imports them."""

import re
import textwrap
from importlib.util import find_spec

from qpasses.errors import UnverifiedError
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import RunFailure

HALF_PRECISION = {"tract": ("MatMulNBits",)}
"""By runtime: the operators whose kernels keep their scales in float16."""

_DISTRIBUTIONS = {
    "openvino": ("openvino", "openvino"),
    "tract": ("tract", "tract"),
    "opencv": ("cv2", "opencv-python-headless"),
}
"""By runtime: its module, and the package that holds it."""
_SOURCE_LOCATION = re.compile(r"(?:Exception from |Check '[^']*' failed at )?\S+\.[ch]pp:\d+: ")
_MAX_REASON = 300


def extra_runtime(name: str) -> Runtime:
    module, package = _DISTRIBUTIONS[name]
    if find_spec(module) is None:
        raise UnverifiedError(f"{name} is not installed; run: pip install {package}")
    return Runtime(name, ["qpasses.runtime.foreign", name])


def refusal(name: str, failure: RunFailure) -> str:
    """Their own messages can run to pages."""
    reason = textwrap.shorten(_SOURCE_LOCATION.sub("", str(failure)), _MAX_REASON)
    return (
        f"{name} cannot run the candidate: {reason}; "
        f"optimize it with --target {name}, and if need be pin its sizes with --input-shape"
    )
