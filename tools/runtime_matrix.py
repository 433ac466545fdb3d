"""Does each quantized model run correctly on OpenVINO, tract, OpenCV and WebGPU, with free sizes?

A cell reads "as given → after `optimize`". As given, a model is run once on its sample, which
shows only a refusal or an error well above the quantization noise.
"""

from __future__ import annotations

import argparse
import sys
import tempfile

import qpasses
from qpasses.base.errors import UnverifiedError
from qpasses.base.options import Options
from qpasses.model.stored import read
from qpasses.runtime.backends import backend_names
from qpasses.runtime.client import Runtime
from qpasses.validation.deployment.probe import Kind, Probe
from tools import corpus
from tools.tables import table

MODELS = (
    "magika_dyn", "magika_qdq", "ocr_cls_dyn", "ocr_cls_qdq", "ocr_rec_dyn", "ocr_rec_qdq",
    "minilm_dyn", "minilm_qdq", "minilm_q4", "minilm_qattn", "minilm_fused", "resnet_dyn",
    "resnet_qdq", "resnet_qdq_sym", "resnet_qop", "distilbert_qdq", "whisper_dyn", "piper_dyn",
    "kokoro_dyn",
)  # fmt: skip
_WORDS = {Kind.REFUSED: "refused", Kind.WRONG: "**wrong**", Kind.MISPLACED: "CPU"}


def as_given(model: corpus.Model, name: str) -> str:
    stored, sample = read(model.path), model.inputs()
    with Runtime() as onnxruntime, Runtime(name) as runtime:
        probe = Probe(runtime, onnxruntime, Options())
        fault = probe.placement_fault(stored, sample) or probe.gross_fault(stored, sample)
    return _WORDS[fault.kind] if fault else "runs"


def optimized(model: corpus.Model, name: str) -> str:
    try:
        report = qpasses.optimize(model.path, target=name, inputs=[model.inputs_path]).report
    except qpasses.QpassesError as error:
        print(error, file=sys.stderr)
        return f"exit {error.exit_code}"
    print(*report["remarks"], sep="\n", file=sys.stderr)
    deployment = report["deployment"]
    if deployment["status"] != "passed":
        return str(deployment["status"])
    return "repaired" if deployment["repairs"] else "right"


def cell(model: corpus.Model, name: str) -> str:
    try:
        text = f"{as_given(model, name)} → {optimized(model, name)}"
    except UnverifiedError as error:
        text = str(error)
    print(f"{model.name} on {name}: {text}", file=sys.stderr, flush=True)
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    corpus.add_arguments(parser)
    parser.add_argument("--runtime", action="append", choices=backend_names(), help="repeatable")
    arguments = parser.parse_args()
    runtimes = arguments.runtime or [name for name in backend_names() if name != "onnxruntime"]
    with tempfile.TemporaryDirectory() as tempfile.tempdir:  # For the regions of failures.
        rows = [
            [model.name, *(cell(model, name) for name in runtimes)]
            for model in corpus.models(arguments.names or MODELS, arguments.corpus)
        ]
    print(table(["model", *runtimes], rows))


if __name__ == "__main__":
    main()
