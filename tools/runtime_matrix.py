"""Does each quantized model run correctly on OpenVINO, tract and OpenCV, before and after?

Every cell is `qpasses verify --runtime` against the original on onnxruntime.
"""

from __future__ import annotations

import argparse
import tempfile
from typing import Any

import qpasses
from qpasses.model.stored import ModelSource
from qpasses.options import RUNTIMES
from tools import corpus
from tools.tables import table

MODELS = (
    "minilm_dyn", "minilm_qdq", "minilm_q4", "minilm_qattn", "minilm_fused", "resnet_dyn",
    "resnet_qdq", "resnet_qdq_sym", "resnet_qop", "distilbert_qdq", "whisper_dyn",
)  # fmt: skip
REFUSED = "refused"


def outcome(model: corpus.Model, candidate: ModelSource, runtime: str, **pins: Any) -> str:
    inputs = [model.inputs_path]
    try:
        report = qpasses.verify(
            model.path, candidate, runtime=runtime, inputs=inputs, **pins
        ).report
    except qpasses.MismatchError as error:
        assert error.report is not None
        outputs = error.report["validation"]["outputs"]
        return f"**wrong** ({largest_error(outputs)})" if outputs else REFUSED
    return f"ok ({largest_error(report['validation']['outputs'])})"


def largest_error(outputs: list[dict[str, Any]]) -> str:
    errors = [output["relative_error"] for output in outputs]
    return "not finite" if None in errors else f"{max(errors):.1%}"


def after(model: corpus.Model, runtime: str, **pins: Any) -> str:
    try:
        result = qpasses.optimize(model.path, target=runtime, inputs=[model.inputs_path], **pins)
    except qpasses.QpassesError as error:
        return f"exit {error.exit_code}"
    return outcome(model, result.to_proto(), runtime, **pins)


def cells(model: corpus.Model, runtime: str) -> list[str]:
    """Shapes are pinned only if the runtime refuses the result with them free."""
    result = after(model, runtime)
    if result == REFUSED:
        shapes = {name: array.shape for name, array in model.inputs().items()}
        result = f"{after(model, runtime, input_shapes=shapes)}, pinned"
    return [outcome(model, model.path, runtime), result]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    corpus.add_arguments(parser)
    arguments = parser.parse_args()
    runtimes = RUNTIMES[1:]
    header = ["model", *(f"{name} {when}" for name in runtimes for when in ("before", "after"))]
    with tempfile.TemporaryDirectory() as tempfile.tempdir:  # For the regions of failures.
        rows = [
            [model.name, *(cell for runtime in runtimes for cell in cells(model, runtime))]
            for model in corpus.models(arguments.names or MODELS, arguments.corpus)
        ]
    print(table(header, rows))


if __name__ == "__main__":
    main()
