"""Speech to text with Whisper, and a stream through Silero's voice detector."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tools.building.inputs import SAMPLE_RATE
from tools.building.sources import from_wheel
from tools.tasks.task import Task, call, kept, session
from tools.tasks.text import export, generate, sentences

_WHISPER = "openai/whisper-tiny"
_TRANSCRIBE_ENGLISH, _END = [50258, 50259, 50359, 50363], 50257
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_FRAME, _CONTEXT = 512, 64


def _spoken(count: int) -> list[Any]:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig
    from scipy.signal import resample_poly

    files = (hf_hub_download("rhasspy/piper-voices", _VOICE + end) for end in ("", ".json"))
    voice, steady = PiperVoice.load(*files), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    chunks = (next(iter(voice.synthesize(text, steady))) for text in sentences(count))
    return [resample_poly(one.audio_float_array, SAMPLE_RATE, one.sample_rate) for one in chunks]


def _spectrograms() -> list[Any]:
    from transformers import AutoFeatureExtractor

    extract = partial(AutoFeatureExtractor.from_pretrained(_WHISPER), sampling_rate=SAMPLE_RATE)
    return [extract(clip, return_tensors="np")["input_features"] for clip in _spoken(32)]


def _streams() -> list[Any]:
    """Put speech of many loudnesses between pauses, in noise."""
    rng = np.random.default_rng(0)
    clips = (np.pad(clip, SAMPLE_RATE) * 10 ** rng.uniform(-1.5, 0) for clip in _spoken(16))
    return [(clip + rng.normal(0, 0.003, len(clip))).astype(np.float32) for clip in clips]


def _detect(folder: Path, streams: Sequence[Any]) -> list[Any]:
    model, decisions = session(folder / "model.onnx"), []
    for sound in streams:
        state = np.zeros((2, 1, 128), np.float32)
        for start in range(0, len(sound) - _FRAME - _CONTEXT, _FRAME):
            frame = sound[None, start : start + _FRAME + _CONTEXT]
            chance, state = call(model, input=frame, state=state, sr=np.array(SAMPLE_RATE)).values()
            decisions.append(chance.item() > 0.5)
    return decisions


SPEECH = Task(
    "words",
    partial(export, _WHISPER, "automatic-speech-recognition-with-past"),
    _spectrograms,
    partial(generate, _TRANSCRIBE_ENGLISH, _END),
    kept,
)
STREAM = Task(
    "decisions",
    lambda folder: from_wheel(
        "silero-vad==6.3", "silero_vad/data/silero_vad.onnx", folder / "model.onnx", []
    ),
    _streams,
    _detect,
    lambda wanted, got: float(np.mean(np.equal(wanted, got))),
)
