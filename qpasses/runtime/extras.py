"""The runtimes that are optional extras, seen from the parent, which never imports them."""

from importlib.util import find_spec

from qpasses.errors import UnverifiedError
from qpasses.runtime.client import Runtime

_MODULES = {"openvino": "openvino", "tract": "tract", "opencv": "cv2"}


def extra_runtime(name: str) -> Runtime:
    if find_spec(_MODULES[name]) is None:
        raise UnverifiedError(f"{name} is not installed; run: pip install 'qpasses[{name}]'")
    return Runtime(name, ["qpasses.runtime.foreign", name])
