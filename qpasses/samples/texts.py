"""Turn a file with a text on each line into samples, with the model's own tokenizer."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from qpasses.base.errors import UsageError
from qpasses.samples.sources import Source

_TOKENIZER = "tokenizer.json"
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_PADDING = {"direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
_TRUNCATION = {"direction": "Right", "strategy": "LongestFirst", "stride": 0}
_MOST_TOKENS = 512
"""Most encoders have no more positions, and longer texts would only slow calibration."""
_LIMITS = {
    "tokenizer_config.json": "model_max_length",
    "sentence_bert_config.json": "max_seq_length",
    "config.json": "max_position_embeddings",
}


def is_texts(given: object) -> bool:
    return isinstance(given, str | PathLike) and Path(given).suffix.lower() == ".txt"


def tokenized(
    file: Path, model: Path | None, inputs: Collection[str], length: int | None
) -> Iterator[Source]:
    """Yield a sample for each line that is not blank. `length` is the model's, if that is fixed."""
    tokenizer = _tokenizer(file, model, length)
    for number, line in enumerate(_lines(file), 1):
        if text := line.strip():
            encoding = tokenizer.encode(text)
            fields = {name: field for name, field in _FIELDS.items() if name in inputs} or _FIELDS
            values = {name: np.array([getattr(encoding, field)]) for name, field in fields.items()}
            yield Source(f"{file}:{number}", values)


def _lines(file: Path) -> list[str]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}") from error
    except UnicodeError as error:
        raise UsageError(f"{file} is not UTF-8 text; save it as that") from error
    if "\0" in text:
        raise UsageError(f"{file} is not UTF-8 text; save it as that")
    if not text.strip():
        raise UsageError(f"{file} is empty; put a text on each line")
    return text.split("\n")


def _tokenizer(file: Path, model: Path | None, length: int | None) -> Any:
    """Load the one beside the model, or in the folder above, as when the graphs are in onnx/."""
    folders = model.absolute().parents[:2] if model else ()
    if not (folder := next((one for one in folders if (one / _TOKENIZER).is_file()), None)):
        raise UsageError(
            f"{file}: texts need a {_TOKENIZER} in the model's folder; put it there, "
            "or make samples with `qpasses record`"
        )
    from tokenizers import Tokenizer

    try:  # Through the file's own settings, since the library's setters differ by version.
        settings = json.loads((folder / _TOKENIZER).read_bytes())
        padding = _PADDING | (settings.get("padding") or {}) | {"strategy": {"Fixed": length}}
        settings["padding"] = padding if length else None
        settings["truncation"] = _TRUNCATION | {"max_length": length or min(_limits(folder))}
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # Since 1.0.
    except Exception as error:  # The library raises nothing more specific.
        raise UsageError(f"{folder / _TOKENIZER} cannot be read: {error}") from error


def _limits(folder: Path) -> Iterator[int]:
    yield _MOST_TOKENS
    for name, key in _LIMITS.items():
        with suppress(OSError, ValueError, KeyError, TypeError):
            yield int(json.loads((folder / name).read_bytes())[key])
