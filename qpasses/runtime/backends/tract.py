"""tract."""

import os
from typing import Any

from qpasses.runtime.backends import Backend, Runner, as_file
from qpasses.runtime.messages import Load, Sample


def _load(load: Load) -> Runner:
    os.environ["RUST_LIB_BACKTRACE"] = "0"  # It would be part of every message.
    import tract

    with as_file(load) as model:
        runnable = tract.onnx().load(model.path).into_model().into_runnable()
    # It holds int64 results as symbolic sizes, which numpy cannot take.
    symbolic = ["tdim" in str(fact).lower() for fact in runnable.output_facts()]

    def run(sample: Sample) -> dict[str, Any]:
        results = runnable.run([sample[name] for name in model.inputs])
        return {
            name: (result.convert_to(tract.DatumType.I64) if is_size else result).to_numpy().copy()
            for name, result, is_size in zip(model.outputs, results, symbolic, strict=True)
        }

    return run


# It keeps the scales of MatMulNBits in float16.
BACKEND = Backend("tract", _load, "tract", "tract", half_precision=["MatMulNBits"])
