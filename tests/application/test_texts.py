"""A file of texts becomes samples, by the tokenizer in the model's folder."""

from pathlib import Path

import pytest

from qpasses import UsageError
from qpasses.base.options import Options
from qpasses.samples.resolve import resolved
from tests.support.command import saved

TOKENIZER = """{
  "version": "1.0", "truncation": null, "padding": null, "added_tokens": [], "normalizer": null,
  "pre_tokenizer": {"type": "Whitespace"}, "post_processor": null, "decoder": null,
  "model": {
    "type": "WordPiece", "unk_token": "?", "continuing_subword_prefix": "##",
    "max_input_chars_per_word": 100, "vocab": {"_": 0, "?": 1, "a": 2, "\\u00e9": 3}
  }
}"""


@pytest.fixture
def tokens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("onnx").mkdir()
    Path("tokenizer.json").write_text(TOKENIZER)
    Path("config.json").write_text('{"max_position_embeddings": 3}')

    def tokens(text, length="n"):
        shape = f"int64[1, {length}]"
        graph = f"g ({shape} input_ids) => ({shape} y) {{ y = Neg(input_ids) }}"
        Path("texts.txt").write_bytes(text)
        sources = resolved(Options(inputs=["texts.txt"]), saved("onnx/model.onnx", graph)).inputs
        return [source.values["input_ids"][0].tolist() for source in sources]

    return tokens


def test_each_line_is_a_sample_that_fits_the_model(tokens):
    assert tokens("a é\r\n\r\n a b a a a\rb".encode("utf-8-sig")) == [[2, 3], [2, 1, 2], [1]]
    assert tokens(b"a\na a a a a", length=4) == [[2, 0, 0, 0], [2, 2, 2, 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"\n", "is empty"),
        ("é".encode("cp1252"), "not UTF-8"),
        ("a".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_bad_file(tokens, text, message):
    with pytest.raises(UsageError, match=message):
        tokens(text)


def test_a_missing_or_damaged_tokenizer(tokens):
    Path("tokenizer.json").write_text("{}")
    with pytest.raises(UsageError, match="cannot be read"):
        tokens(b"a")
    Path("tokenizer.json").unlink()
    with pytest.raises(UsageError, match=r"need a tokenizer\.json"):
        tokens(b"a")
