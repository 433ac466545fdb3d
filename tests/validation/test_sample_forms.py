"""Samples as people keep them: stacked, by class, with labels, behind a reader, or damaged."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import qpasses
from qpasses.base.options import Options
from qpasses.model.stored import read
from qpasses.runtime.copies import program_of
from qpasses.samples.given import GivenSamples
from qpasses.testing import parse_model

MODEL = parse_model(
    "g (float[1, 64] x) => (float[1, 64] y) <float[64, 64] w = {...}> { y = MatMul(x, w) }"
)
STACK = np.random.default_rng(0).normal(size=(12, 64)).astype(np.float32)


def written(save, path, *arrays, **named):
    path.parent.mkdir(exist_ok=True)
    save(path, *arrays, **named)
    return path


def by_class(folder):
    for at, row in enumerate(STACK):
        written(np.save, folder / f"class{at % 3}" / f"{at:02}.npy", row)
    return [folder]


FORMS = {
    "an array": lambda _: STACK,
    "an .npy": lambda folder: [written(np.save, folder / "all.npy", STACK)],
    "an .npz with labels of objects": lambda folder: [
        written(np.savez, folder / "all.npz", x=STACK, names=np.array([{}] * 12))
    ],
    "folders by class": by_class,
    "tuples with labels": lambda _: [(row, 1) for row in STACK],
    "a reader": lambda _: SimpleNamespace(
        get_next=partial(next, iter({"x": row[None]} for row in STACK), None)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_every_sample(form, tmp_path):
    inputs = Options.of("quantize", inputs=FORMS[form](tmp_path)).inputs
    samples = GivenSamples(inputs, program_of(read(MODEL)), needs_many=True)
    np.testing.assert_array_equal(np.concatenate([sample["x"] for sample in samples]), STACK)


@pytest.mark.parametrize("value", [np.nan, 1e9])
def test_a_file_with_a_wild_value_is_named(value, tmp_path):
    by_class(tmp_path)
    np.save(tmp_path / "class1" / "04.npy", np.r_[value, STACK[4, 1:]].astype(np.float32))
    with pytest.raises(qpasses.UsageError, match=r"04\.npy"):
        qpasses.quantize(MODEL, inputs=[tmp_path])


def test_a_damaged_file_is_named(tmp_path):
    path = written(np.savez, tmp_path / "cut.npz", x=STACK)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(qpasses.UsageError, match=r"cut\.npz: it is damaged"):
        qpasses.quantize(MODEL, inputs=[path])


def test_a_budget_beyond_any_float_is_a_usage_error():
    with pytest.raises(qpasses.UsageError, match=r"min.snr"):
        qpasses.quantize(MODEL, inputs=STACK, min_snr=5000)
