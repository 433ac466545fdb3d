"""OpenVINO's CPU plug-in."""

from typing import Any

from qpasses.runtime.backends import Backend, Runner, as_file
from qpasses.runtime.messages import Load, Mode, Sample

_PRECISE = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
"""By default it computes in 16 bits where the CPU can, and quantizes float activations."""


def _load(load: Load) -> Runner:
    import openvino

    settings: dict[str, object] = {"INFERENCE_NUM_THREADS": load.threads} if load.threads else {}
    settings |= _PRECISE if load.mode == Mode.REFERENCE else {}
    with as_file(load) as model:
        compiled = openvino.Core().compile_model(model.path, "CPU", settings)

    idle = [compiled.create_infer_request()]

    def run(sample: Sample) -> dict[str, Any]:
        """Requests are used again, as in deployment. Two samples may be under way at once."""
        try:
            request = idle.pop()
        except IndexError:
            request = compiled.create_infer_request()
        # With shared inputs, a later run may write over the arrays of an earlier one.
        results = request.infer([sample[name] for name in model.inputs], share_inputs=False)
        idle.append(request)
        return dict(zip(model.outputs, results.to_tuple(), strict=True))

    return run


BACKEND = Backend("openvino", _load, "openvino", "openvino", has_lossy_defaults=True)
