"""onnxruntime's WebGPU provider, as the child runs it: on a GPU, or else in software."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from qpasses.runtime.messages import Sample

ON_CPU = "qpasses: nodes on the CPU"
"""A sample with this key is not run, but answered with `Session.nodes_on_cpu`."""

_BROWSER_FOLDERS = ("/usr/lib/chromium", "/usr/lib/chromium-browser", "/opt/google/chrome")
_SOFTWARE_DRIVER = "vk_swiftshader_icd.json"
_ONE_AT_A_TIME = threading.Lock()
"""All sessions share one device."""


class Session:
    def __init__(self, path: Path, outputs: Sequence[str]) -> None:
        with _ONE_AT_A_TIME:
            onnxruntime, device = _provider()
            options = onnxruntime.SessionOptions()
            options.add_provider_for_devices([device], {})
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
            self._session = onnxruntime.InferenceSession(path, options, enable_fallback=False)

    def __call__(self, feeds: Sample) -> Sequence[Any]:
        with _ONE_AT_A_TIME:
            return list(self._session.run(None, dict(feeds)))

    def nodes_on_cpu(self) -> list[str]:
        """Name the nodes that onnxruntime did not give to the provider."""
        parts = self._session.get_provider_graph_assignment_info()
        on_cpu = (part for part in parts if part.ep_name == "CPUExecutionProvider")
        return [node.name for part in on_cpu for node in part.get_nodes()]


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
