"""Search with MiniLM, and translation with T5."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tools.building.inputs import prose
from tools.building.sources import from_hub, from_optimum
from tools.tasks.task import Task, call, kept, session

_MINILM, _T5 = "Xenova/all-MiniLM-L6-v2", "google-t5/t5-small"
_MOST_TOKENS, _NEIGHBOURS = 48, 10


def sentences(count: int) -> list[str]:
    plain = re.findall(r"(?<=\. )[A-Z][a-zA-Z ,]{45,130}\.", prose())
    return [str(one) for one in np.random.default_rng(0).permutation(sorted(set(plain)))[:count]]


def _tokenized(repository: str, prefix: str, count: int) -> list[Any]:
    from transformers import AutoTokenizer

    tokenize = AutoTokenizer.from_pretrained(repository)
    return [np.array([tokenize(prefix + text)["input_ids"]]) for text in sentences(count)]


def _embed(folder: Path, texts: Sequence[Any]) -> list[Any]:
    model = session(folder / "model.onnx")
    runs = (call(model, input_ids=x, attention_mask=x * 0 + 1, token_type_ids=x * 0) for x in texts)
    return [outputs["last_hidden_state"][0].mean(0) for outputs in runs]


def _recall(wanted: list[Any], got: list[Any]) -> float:
    def nearest(embeddings: list[Any]) -> Any:
        unit = np.array(embeddings) / np.linalg.norm(embeddings, axis=1, keepdims=True)
        return np.argsort(-unit @ unit.T)[:, 1 : _NEIGHBOURS + 1]

    return float(np.mean([*map(np.isin, nearest(wanted), nearest(got))]))


def export(repository: str, task: str, folder: Path) -> None:
    """Keep the two separate decoders, since the rivals do not look inside the merged one's If."""
    from_optimum(repository, folder, folder.parents[2] / "venvs", task)
    (folder / "decoder_model_merged.onnx").unlink()


def generate(prompt: list[int], end: int, folder: Path, items: Sequence[Any]) -> list[Any]:
    """Decode greedily with Optimum's encoder and decoders, and give the words."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    names = ("encoder_model", "decoder_model", "decoder_with_past_model")
    encoder, first, later = (session(folder / f"{name}.onnx") for name in names)
    answers = []
    for item in items:
        mask, tokens = np.ones(item.shape[:2], np.int64), list(prompt)
        (states,) = call(encoder, input_ids=item, input_features=item, attention_mask=mask).values()
        values, new = {"encoder_hidden_states": states, "encoder_attention_mask": mask}, prompt
        while len(tokens) < _MOST_TOKENS and tokens[-1] != end:
            positions = np.arange(len(tokens) - len(new), len(tokens))
            decoder = first if new is prompt else later
            outputs = call(decoder, input_ids=np.array([new]), cache_position=positions, **values)
            new = [int(outputs.pop("logits")[0, -1].argmax())]
            values |= {k.replace("present", "past_key_values"): v for k, v in outputs.items()}
            tokens += new
        answers.append(tokenizer.decode(tokens, skip_special_tokens=True).split())
    return answers


SEARCH = Task(
    f"recall@{_NEIGHBOURS}",
    lambda folder: from_hub(_MINILM, "onnx/model.onnx", folder / "model.onnx", []),
    partial(_tokenized, _MINILM, "", 240),
    _embed,
    _recall,
)
TRANSLATION = Task(
    "words",
    partial(export, _T5, "text2text-generation-with-past"),
    partial(_tokenized, _T5, "translate English to German: ", 64),
    partial(generate, [0], 1),
    kept,
)
