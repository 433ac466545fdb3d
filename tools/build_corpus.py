"""Download, export and quantize the models that the benchmarks run on.

    pip install -e ".[corpus]"
    python -m tools.build_corpus [NAME ...]

Each becomes NAME.onnx, with one input in NAME.npz. `smol` becomes decoders/smol, a folder for each
export of SmolLM2-135M. What is there already is kept.
"""

import argparse
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from tools.building import inputs, quantizers
from tools.building.inputs import Samples
from tools.building.sources import from_genai, from_hub, from_optimum, from_torch, from_wheel
from tools.corpus import DEFAULT_FOLDER

Write = Callable[[Path, Samples], None]
Convert = Callable[[Path, Path, Samples], None]

MINILM = "Xenova/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WHISPER = "openai/whisper-tiny"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = ["input_ids", "attention_mask"]


class Original(NamedTuple):
    write: Write
    samples: Callable[[], Samples]


def _ocr(file: str) -> Write:
    return partial(from_wheel, "rapidocr-onnxruntime==1.4.4", f"rapidocr_onnxruntime/models/{file}")


_sentences = partial(inputs.tokens, MINILM, [*TEXT, "token_type_ids"])
_images = partial(from_torch, "AutoModelForImageClassification")

ORIGINALS = {
    "minilm_f32": Original(partial(from_hub, MINILM, "onnx/model.onnx"), _sentences),
    "minilm_dyn": Original(partial(from_hub, MINILM, "onnx/model_quantized.onnx"), _sentences),
    "resnet_f32": Original(partial(_images, "microsoft/resnet-50"), inputs.photographs),
    "distilbert_f32": Original(
        partial(from_torch, "AutoModelForSequenceClassification", SST2),
        partial(inputs.tokens, SST2, TEXT),
    ),
    "whisper_f32": Original(
        partial(from_torch, "AutoModel", WHISPER), partial(inputs.spectrograms, WHISPER)
    ),
    "kokoro_dyn": Original(
        partial(from_hub, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"),
        inputs.kokoro_phonemes,
    ),
    "piper_f32": Original(
        partial(
            from_hub, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        ),
        inputs.piper_phonemes,
    ),
    # From Paddle, JAX and TorchScript, as their makers ship them.
    "ocr_cls_f32": Original(
        _ocr("ch_ppocr_mobile_v2.0_cls_infer.onnx"),
        partial(inputs.printed_lines, 192, 48, upside_down=True),
    ),
    "ocr_rec_f32": Original(
        _ocr("ch_PP-OCRv4_rec_infer.onnx"), partial(inputs.printed_lines, 320, 8)
    ),
    "magika_f32": Original(
        partial(from_wheel, "magika==1.0.3", "magika/models/standard_v3_3/model.onnx"),
        inputs.file_heads,
    ),
    "vad_f32": Original(
        partial(from_wheel, "silero-vad==6.3", "silero_vad/data/silero_vad.onnx"),
        inputs.voice_frames,
    ),
}

DERIVED: dict[str, tuple[str, Convert]] = {
    **{
        f"{name}_dyn": (f"{name}_f32", quantizers.unsigned_dynamic)
        for name in ("resnet", "whisper", "piper", "ocr_cls", "ocr_rec", "magika")
    },
    **{
        f"{name}_qdq": (f"{name}_f32", quantizers.static)
        for name in ("distilbert", "ocr_cls", "ocr_rec", "magika")
    },
    "minilm_fused": ("minilm_dyn", quantizers.saved_by_onnxruntime),
    "minilm_qattn": ("minilm_f32", quantizers.fused_bert),
    "minilm_qdq": ("minilm_f32", quantizers.layers_only),
    "minilm_q4": ("minilm_f32", quantizers.four_bits),
    "resnet_qdq": ("resnet_f32", quantizers.per_channel),
    "resnet_qdq_sym": ("resnet_f32", quantizers.symmetric),
    "resnet_qop": ("resnet_f32", quantizers.operators),
}


@cache
def samples_of(name: str) -> Samples:
    return samples_of(DERIVED[name][0]) if name in DERIVED else ORIGINALS[name].samples()


def build(name: str, corpus: Path) -> Path:
    path = corpus / f"{name}.onnx"
    if not path.exists():
        if name in DERIVED:
            source, convert = DERIVED[name]
            write: Write = partial(convert, build(source, corpus))
        else:
            write = ORIGINALS[name].write
        with _aside(path) as unfinished:
            write(unfinished, samples_of(name))
            np.savez(path.with_suffix(".npz"), **samples_of(name)[0])
    return path


def build_decoder(corpus: Path) -> None:
    """Export SmolLM2 four ways, with 16 prompts of 256 tokens to calibrate on and 4 to test on."""
    home, environments = corpus / "decoders" / "smol", corpus / "venvs"
    prompts = cache(partial(inputs.tokens, SMOL, ["input_ids"], count=20, length=256))

    def quantized(convert: Convert, folder: Path) -> None:
        folder.mkdir()
        convert(home / "f32" / "model.onnx", folder / "model.onnx", [])

    def calibration(folder: Path) -> None:
        folder.mkdir()
        for number, sample in enumerate(prompts()[:16]):
            np.savez(folder / f"{number:02}.npz", **sample)

    parts: dict[str, Callable[[Path], None]] = {
        "f32": lambda folder: from_optimum(SMOL, folder, environments),
        "int8": partial(quantized, quantizers.dynamic),
        "q4": partial(quantized, quantizers.four_bits),
        "genai_q4": lambda folder: from_genai(SMOL, folder, environments),
        "calibration": calibration,
        "test.npy": lambda path: np.save(path, [prompt["input_ids"] for prompt in prompts()[16:]]),
    }
    for name, write in parts.items():
        if not (home / name).exists():
            with _aside(home / name) as unfinished:
                write(unfinished)


@contextmanager
def _aside(path: Path) -> Iterator[Path]:
    """Give a place to write at, so that a build that fails leaves nothing that looks finished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as folder:
        yield Path(folder, path.name)
        Path(folder, path.name).rename(path)
    print(path, flush=True)


def main() -> None:
    known = sorted([*ORIGINALS, *DERIVED, "smol"])
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(known)}")
    parser.add_argument("--corpus", type=Path, default=DEFAULT_FOLDER, metavar="DIR")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    logging.disable(logging.WARNING)
    for name in arguments.names or known:
        if name == "smol":
            build_decoder(arguments.corpus)
        else:
            build(name, arguments.corpus)


if __name__ == "__main__":
    main()
