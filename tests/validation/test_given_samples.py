"""Samples as people save them."""

import numpy as np
import onnx
import pytest

import qpasses
from qpasses import UsageError
from qpasses.model.stored import read
from qpasses.runtime.copies import program_of
from qpasses.samples.given import GivenSamples
from qpasses.testing import parse_model
from tests.support.command import run_command, saved

IMAGE = "g (float[n,3,4] x) => (float[n,3,4] y) { y = Relu(x) }"
X = np.arange(12, dtype=np.float32).reshape(1, 3, 4)
DECODER = """g (int64[b,s] input_ids, int64[b,total] attention_mask, int64[b,s] position_ids,
    float[b,2,p,4] past_key, bool[1] use_cache_branch) => (int64[b,s] y) { y = Neg(input_ids) }"""


def given(text, *sources):
    return list(GivenSamples(sources, program_of(read(parse_model(text)))))


def as_test_data(folder):
    (folder / "test_data_set_0").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(X), folder / "test_data_set_0" / "input_0.pb")


SAVED = {
    ".npy": lambda folder: np.save(folder / "a.npy", X),
    "an unnamed array": lambda folder: np.savez(folder / "a.npz", X),
    "float64": lambda folder: np.savez(folder / "a.npz", x=np.float64(X)),
    "no batch axis": lambda folder: np.savez_compressed(folder / "a.npz", x=X[0]),
    "with a label": lambda folder: np.savez(folder / "a.npz", x=X, label=3),
    "ONNX's test data": as_test_data,
}


@pytest.mark.parametrize("form", SAVED)
def test_each_form_gives_the_same_sample(form, tmp_path):
    SAVED[form](tmp_path)
    (tmp_path / "notes.txt").write_text("not a sample")
    for source in (tmp_path, next(path for path in tmp_path.iterdir() if path.suffix != ".txt")):
        ((name, array),) = (item for sample in given(IMAGE, source) for item in sample.items())
        assert (name, array.dtype, array.tolist()) == ("x", X.dtype, X.tolist())


def test_a_decoders_inputs_follow_from_its_tokens():
    (sample,) = given(DECODER, np.int32([5, 6, 7]))
    assert {name: array.tolist() for name, array in sample.items()} == {
        "input_ids": [[5, 6, 7]],
        "attention_mask": [[1, 1, 1]],
        "position_ids": [[0, 1, 2]],
        "past_key": [[[], []]],
        "use_cache_branch": [False],
    }


def test_positions_follow_a_cache_and_padding_on_the_left():
    past, mask = np.zeros((1, 2, 3, 4), np.float32), [[0, 1, 1, 1]]
    (sample,) = given(DECODER, {"input_ids": [[9]], "past_key": past, "attention_mask": mask})
    assert (sample["position_ids"].tolist(), sample["use_cache_branch"].all()) == ([[2]], True)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"input_ids": [[0.5]]}, "is float64, but the model takes int64"),
        ({"input_ids": [[1]], "atention_mask": [[0]]}, "did you mean 'attention_mask'"),
        ({"attention_mask": [[1]]}, "input 'input_ids' is missing"),
    ],
)
def test_what_is_ambiguous_is_named(sample, message):
    with pytest.raises(UsageError, match=message):
        given(DECODER, sample)


def test_an_empty_folder_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"no \.npz"):
        given(IMAGE, tmp_path)


def test_several_paths_follow_one_flag_and_add_to_the_generated(tmp_path, capsys):
    model, paths = saved(tmp_path / "m.onnx", IMAGE), [tmp_path / "a.npy", tmp_path / "b.npy"]
    for path in paths:
        np.save(path, np.ones((9, 3, 4), np.float32))
    assert run_command(capsys, "verify", model, model, "--inputs", *paths).code == 0
    assert run_command(capsys, "verify", "--inputs", paths[0], model, model).code == 0
    samples = qpasses.verify(model, model, inputs=iter(paths)).report["validation"]["samples"]
    assert samples.count({"x": [9, 3, 4]}) == 2 < len(samples)


@pytest.mark.parametrize(
    "text",
    [
        """g (string[n,1] city) => (float[n,3] y) <int64 first = {0}> {
          column = Gather<axis = 1>(city, first)
          y = ai.onnx.ml.OneHotEncoder<cats_strings = ["oslo", "lima", "rome"], zeros = 0>(column)
        }""",
        """g (map(string, float) d) => (float[1,2] y) {
          y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(d)
        }""",
        """g (float[1,1,n] x, int64 rate) => (float[1,1,m] y)
          <int64 high = {16000}, float[1,1,200] long = {...}, float[1,1,2] short = {...}> {
          is_high = Equal(rate, high)
          y = If(is_high) <
            then_branch = t () => (float[1,1,m] a) {
              c = Conv(x, long) same = Identity(c) a = Neg(same) },
            else_branch = e () => (float[1,1,m] b) { b = Conv(x, short) }>
        }""",
    ],
    ids=["categories", "a map", "a branch that needs its own length"],
)
def test_ordinary_models_need_no_samples(text):
    validation = qpasses.optimize(parse_model(text)).report["validation"]
    assert validation["status"] == "exact" and "not_run_whole" not in validation
