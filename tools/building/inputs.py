"""Realistic inputs that need no data set: prose, photographs, lines of print and a hum."""

from collections.abc import Sequence
from functools import cache
from pydoc_data.topics import topics
from typing import Any, TypeAlias

import numpy as np

Samples: TypeAlias = list[dict[str, Any]]

SAMPLE_RATE = 16_000


@cache
def prose() -> str:
    """Give the running text of Python's language reference, without its code and grammar."""
    lines = (line for name in sorted(topics) for line in topics[name].splitlines())
    return " ".join(line for line in lines if line[:1].isalpha() and len(line) > 50)


def passages(count: int, letters: int) -> list[str]:
    starts = np.random.default_rng(0).integers(len(prose()) - letters, size=count)
    return [prose()[start : start + letters] for start in starts]


def tokens(repository: str, names: Sequence[str], count: int = 4, length: int = 128) -> Samples:
    from transformers import AutoTokenizer

    tokenize = AutoTokenizer.from_pretrained(repository)
    settings = {"max_length": length, "truncation": True, "return_token_type_ids": True}
    encoded = [tokenize(text, **settings) for text in passages(count, 10 * length)]
    return [{name: np.array([fields[name]], np.int64) for name in names} for fields in encoded]


def photographs() -> Samples:
    from PIL import Image
    from skimage import data

    mean, deviation = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    originals = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    resized = (np.asarray(Image.fromarray(image).resize((224, 224))) for image in originals)
    return [{"pixel_values": _as_batch((image / 255 - mean) / deviation)} for image in resized]


def printed_lines(width: int, count: int, upside_down: bool = False) -> Samples:
    """Draw lines of text 48 pixels high, as PaddleOCR takes them. Some may be upside down."""
    from PIL import Image, ImageDraw

    rng, samples = np.random.default_rng(0), []
    for number, text in enumerate(passages(count, 40)):
        paper, ink = int(rng.integers(180, 256)), int(rng.integers(80))
        line = Image.new("L", (width, 48), paper)
        ImageDraw.Draw(line).text((2, 5), text, fill=ink, font_size=int(rng.integers(24, 36)))
        grey = np.asarray(line.rotate(180 * (upside_down and number % 2)))
        scanned = grey[..., None] + rng.normal(0, 3, (48, width, 3))
        samples.append({"x": _as_batch(scanned / 127.5 - 1)})
    return samples


def printed_pages(side: int, count: int) -> Samples:
    """Scatter lines of text over square pages, for a text detector."""
    rng, samples = np.random.default_rng(0), []
    lines = iter(printed_lines(side // 2, count * (rows := side // 48 // 2)))
    for _ in range(count):
        page = rng.normal(rng.uniform(0.5, 0.9), 0.02, (1, 3, side, side)).astype(np.float32)
        for top in 48 * rng.choice(side // 48, rows, replace=False):
            left = rng.integers(side // 2)
            page[..., top : top + 48, left : left + side // 2] = next(lines)["x"]
        samples.append({"x": page})
    return samples


def _as_batch(image: Any) -> Any:
    return np.moveaxis(image, -1, 0)[None].astype(np.float32)


def hum(seconds: float) -> Any:
    """Sum the harmonics of a wandering pitch, in bursts as long as syllables."""
    time = np.linspace(0, seconds, round(seconds * SAMPLE_RATE), endpoint=False)
    phase = 2 * np.pi * np.cumsum(150 + 40 * np.sin(2 * time)) / SAMPLE_RATE
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12))
    return (0.2 * voice * np.sin(12 * time) ** 2).astype(np.float32)


def spectrograms(repository: str) -> Samples:
    from transformers import AutoFeatureExtractor

    extract = AutoFeatureExtractor.from_pretrained(repository)
    return [dict(extract(hum(8), sampling_rate=SAMPLE_RATE, return_tensors="np"))]


def voice_frames() -> Samples:
    state = np.zeros((2, 1, 128), np.float32)
    return [{"input": hum(1)[None, 2000:2576], "state": state, "sr": np.array(SAMPLE_RATE)}]


def file_heads() -> Samples:
    heads = (text.encode()[:2048] for text in passages(8, 2048))
    return [{"bytes": np.array([list(head)], np.int32)} for head in heads]


def kokoro_phonemes() -> Samples:
    rng = np.random.default_rng(0)
    phonemes = np.pad(rng.integers(43, 157, (1, 22)), [(0, 0), (1, 1)])
    style = rng.normal(0, 0.15, (1, 256)).astype(np.float32)
    return [{"input_ids": phonemes, "style": style, "speed": np.array([1], np.float32)}]


def piper_phonemes() -> Samples:
    phonemes = np.random.default_rng(0).integers(3, 120, (1, 40))
    without_noise = np.array([0, 1, 0], np.float32)
    return [{"input": phonemes, "input_lengths": np.array([40]), "scales": without_noise}]
