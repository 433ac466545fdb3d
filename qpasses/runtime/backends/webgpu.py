"""onnxruntime's WebGPU provider: on a GPU, or else in software."""

from __future__ import annotations

import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

from qpasses.runtime.backends import Backend, Runner, as_file
from qpasses.runtime.messages import Load, Mode, Sample

_BROWSER_FOLDERS = ("/usr/lib/chromium", "/usr/lib/chromium-browser", "/opt/google/chrome")
_SOFTWARE_DRIVER = "vk_swiftshader_icd.json"
_ONE_AT_A_TIME = threading.Lock()
"""All sessions share one device."""


def _load(load: Load) -> Runner:
    with as_file(load) as model, _ONE_AT_A_TIME:
        onnxruntime, device = _provider()
        options = onnxruntime.SessionOptions()
        options.add_provider_for_devices([device], {})
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        session = onnxruntime.InferenceSession(model.path, options, enable_fallback=False)

    def run(sample: Sample) -> dict[str, Any]:
        if load.mode == Mode.PLACEMENT:
            parts = session.get_provider_graph_assignment_info()
            on_cpu = (part for part in parts if part.ep_name == "CPUExecutionProvider")
            return {node.name: "CPU" for part in on_cpu for node in part.get_nodes()}
        with _ONE_AT_A_TIME:
            results = session.run(None, {name: sample[name] for name in model.inputs})
        return dict(zip(model.outputs, results, strict=True))

    return run


@cache
def _provider() -> tuple[Any, Any]:
    """Register the provider; give onnxruntime and the device."""
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    drivers = (Path(folder, _SOFTWARE_DRIVER) for folder in _BROWSER_FOLDERS)
    driver = next(filter(Path.exists, drivers), None)
    has_gpu = any(Path("/dev").glob("dri/render*")) or Path("/dev/nvidiactl").exists()
    if driver and not has_gpu:
        os.environ.setdefault("VK_ICD_FILENAMES", str(driver))
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    for device in onnxruntime.get_ep_devices():
        if device.ep_name == plugin.get_ep_name():
            return onnxruntime, device
    raise RuntimeError("it finds no GPU")


BACKEND = Backend(
    "webgpu",
    _load,
    "onnxruntime_ep_webgpu",
    "onnxruntime-ep-webgpu",
    half_precision=["Cos", "Sin"],  # WGSL allows them an absolute error of 2^-11.
    is_gpu=True,
    advice="; without a GPU, install Chromium and a Vulkan loader",
)
