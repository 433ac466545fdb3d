"""Quantize a float model by each public recipe, for `tools.bench_quantize` to measure against.

    pip install -e ".[corpus]"
    python -m tools.build_rivals [JOB ...]

A job is a folder frontier/JOB of the corpus, with float.onnx and samples in calibration/ and test/.
Those named here are made if they are missing; put your own beside them. Each recipe adds
RECIPE.onnx, unless that is there already.
"""

import argparse
import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")  # NNCF sends no telemetry under CI.

import numpy as np
import onnx
from onnxruntime.quantization import QuantType

from tools import build_corpus
from tools.building import inputs, quantizers
from tools.building.inputs import Samples
from tools.corpus import DEFAULT_FOLDER

CALIBRATION, TEST = 32, 16
_COUNT, _OPSET, _SIDE = CALIBRATION + TEST, 17, 224


def _crops() -> Iterator[dict[str, object]]:
    """Cut views from each photograph in turn, so that the test's come from the last ones."""
    rng, photographs = np.random.default_rng(0), inputs.photographs()
    for photograph in photographs:
        for _ in range(_COUNT // len(photographs)):
            side = int(rng.integers(_SIDE // 2, _SIDE))
            steps = np.linspace(0, side - 1, _SIDE).astype(int)
            top, left = rng.integers(_SIDE - side + 1, size=2)
            yield {
                "pixel_values": photograph["pixel_values"][..., top + steps[:, None], left + steps]
            }


def _hums() -> Iterator[dict[str, object]]:
    from transformers import AutoFeatureExtractor

    extract = AutoFeatureExtractor.from_pretrained(build_corpus.WHISPER)
    rng, hum = np.random.default_rng(0), inputs.hum(40)
    for _ in range(_COUNT):
        times = np.arange(0, len(hum) / 2, rng.uniform(0.6, 1.6)) + rng.integers(len(hum) // 2)
        sound = np.interp(times, np.arange(len(hum)), hum) + rng.normal(0, 0.003, len(times))
        yield dict(extract(sound, sampling_rate=inputs.SAMPLE_RATE, return_tensors="np"))


JOBS: dict[str, Callable[[], Samples]] = {
    "minilm": partial(
        inputs.tokens, build_corpus.MINILM, [*build_corpus.TEXT, "token_type_ids"], _COUNT
    ),
    "distilbert": partial(inputs.tokens, build_corpus.SST2, build_corpus.TEXT, _COUNT),
    "whisper": lambda: list(_hums()),
    "resnet": lambda: list(_crops()),
    "ocr_rec": partial(inputs.printed_lines, 320, _COUNT),
}


def read_samples(folder: Path) -> Samples:
    return [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]


def by_nncf(source: Path, path: Path, samples: Samples) -> None:
    import nncf

    model = onnx.load(source)
    attentions = [node for node in model.graph.node if node.op_type == "Softmax"]
    settings = {"model_type": nncf.ModelType.TRANSFORMER} if len(attentions) >= 4 else {}
    dataset = nncf.Dataset(samples)
    onnx.save(nncf.quantize(model, dataset, subset_size=len(samples), **settings), path)


def _smoothed(source: Path, path: Path, samples: Samples) -> None:
    import onnxsim

    smooth = onnxsim.apply_smoothquant(str(source), samples)
    onnx.save(onnxsim.quantize_dynamic_matmul_integer_to_float(smooth), path)


def _eight_bit_blocks(source: Path, path: Path, _: Samples) -> None:
    from onnxruntime.quantization import matmul_nbits_quantizer

    settings = {"bits": 8, "block_size": 128, "is_symmetric": True, "accuracy_level": 4}
    blocks = matmul_nbits_quantizer.MatMulNBitsQuantizer(str(source), **settings)
    blocks.process()
    blocks.model.save_model_to_file(str(path))


_static = partial(quantizers.per_channel, activation_type=QuantType.QUInt8)
RECIPES: dict[str, build_corpus.Convert] = {
    "ort_dynamic": partial(quantizers.dynamic, per_channel=True, op_types_to_quantize=["MatMul"]),
    "ort_static": _static,
    "ort_static_layers": partial(_static, op_types_to_quantize=["Conv", "Gemm", "MatMul"]),
    "ort_blocks": _eight_bit_blocks,
    "nncf": by_nncf,
    "onnxsim_smoothquant": _smoothed,
}


def _make_job(name: str, corpus: Path, job: Path) -> None:
    """Write the samples, and the float model folded and at an opset that every recipe takes."""
    import onnxslim

    for number, sample in enumerate(JOBS[name]()):
        (folder := job / ("calibration" if number < CALIBRATION else "test")).mkdir(
            parents=True, exist_ok=True
        )
        np.savez(folder / f"{number:02}.npz", **sample)
    model = onnxslim.slim(onnx.load(build_corpus.build(f"{name}_f32", corpus)))
    if min(opset.version for opset in model.opset_import if not opset.domain) < _OPSET:
        model = onnx.version_converter.convert_version(model, _OPSET)
    onnx.save(model, job / "float.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", default=[*JOBS])
    parser.add_argument("--corpus", type=Path, default=DEFAULT_FOLDER, metavar="DIR")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.jobs:
        job = arguments.corpus / "frontier" / name
        if not (job / "float.onnx").exists():
            if name not in JOBS:
                parser.error(f"{job} has no float.onnx")
            _make_job(name, arguments.corpus, job)
        for recipe, convert in RECIPES.items():
            if not (path := job / f"{recipe}.onnx").exists():
                try:
                    convert(job / "float.onnx", path, read_samples(job / "calibration"))
                except Exception as error:  # A recipe may not take every model.
                    path.unlink(missing_ok=True)
                    print(f"{name}: {recipe} failed: {error!r:.200}")


if __name__ == "__main__":
    main()
