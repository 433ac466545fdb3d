"""OpenCV's dnn module."""

from typing import Any

from qpasses.runtime.backends import Backend, Runner, as_file
from qpasses.runtime.messages import Load, Sample


def _load(load: Load) -> Runner:
    import cv2

    with as_file(load) as model:
        net = cv2.dnn.readNetFromONNX(model.path, cv2.dnn.ENGINE_OPENCV)

    def run(sample: Sample) -> dict[str, Any]:
        for name in model.inputs:
            # Without the wrapper a third axis is taken for an image's channels.
            net.setInput(cv2.Mat(sample[name], wrap_channels=False), name)
        results = zip(model.outputs, net.forward(model.outputs), strict=True)
        return {name: result.copy() for name, result in results}

    return run


BACKEND = Backend("opencv", _load, "cv2", "opencv-python-headless")
