import math
from pathlib import Path

import numpy as np
import onnx
import pytest

from qpasses.base import progress
from qpasses.base.options import MAX_DB
from qpasses.metrics.classes import MAX_KL, Top1
from qpasses.metrics.outputs import Budget, Distance, Distances, logits_among
from qpasses.runtime.program import Program

INF, NAN = math.inf, math.nan


def distance(*pairs, **keywords):
    total = Distance("y", **keywords)
    for wanted, got in pairs:
        total.add(np.asarray(wanted), np.asarray(got))
    return total


def test_sums_run_over_all_samples_whatever_their_size():
    random = np.random.default_rng(0)
    wanted = [random.normal(size=(rows, 700)) * rows for rows in (1, 500)]
    got = [array + random.normal(size=array.shape) for array in wanted]
    measured = distance(*zip(wanted, got, strict=True), metrics=[Top1()])
    x, y = np.concatenate(wanted), np.concatenate(got)
    assert measured.snr_db == pytest.approx(10 * np.log10((x**2).sum() / ((x - y) ** 2).sum()))
    assert measured.cosine == pytest.approx((x * y).sum() / np.linalg.norm(x) / np.linalg.norm(y))
    assert measured.figures["top1"] == np.mean(x.argmax(1) == y.argmax(1))


def test_kl_is_the_mean_over_positions_from_the_reference():
    halves, skewed = np.log([0.5, 0.5]), np.log([0.9, 0.1]) + 7
    measured = distance(([[halves, halves]], [[skewed, halves]]), is_logits=True)
    assert measured.kl == pytest.approx((0.5 * math.log(5 / 9) + 0.5 * math.log(5)) / 2)
    assert distance(([[0, -INF]], [[3, -INF]]), is_logits=True).kl == 0
    assert distance(([[0.0, 1]], [[NAN, 1]]), is_logits=True).kl == MAX_KL


@pytest.mark.parametrize(
    ("wanted", "got", "snr_db"),
    [
        ([10.0], [9.0], 20),
        (10.0, 9.0, 20),
        ([1.0], [1.0], MAX_DB),
        ([], [], MAX_DB),
        ([0.0], [1.0], -MAX_DB),
        ([10, NAN, -INF], [9, 5, -INF], 20),
        ([10.0, 1], [9, NAN], -MAX_DB),
        ([10, INF], [9, -INF], -MAX_DB),
        (np.float16([6e4]), np.float16([-6e4]), -6.0206),
        ([[3.0], [1.0]], [[3.0]], 10),
        ([1, 2], [1, 3], None),
    ],
)
def test_snr_of_unusual_outputs(wanted, got, snr_db):
    assert distance((wanted, got)).snr_db == pytest.approx(snr_db, abs=1e-4)


def test_sequences_and_maps_are_measured():
    measured = Distance("y")
    measured.add([{"a": 6.0, "b": 8.0}], [{"b": 8.0, "a": 7.0}])
    assert measured.snr_db == pytest.approx(20)


def test_a_budget_holds_labels_beside_floats_too():
    labels, both = Distances(), Distances()
    labels.add({"label": np.arange(10)}, {"label": np.arange(10).clip(1)})
    both.add({"label": np.array(1), "y": np.array(10.0)}, {"label": np.array(2), "y": np.array(9)})
    assert Budget(min_snr=20).misses(labels) == ["output 'label' is at 10.0 dB, below 20 dB"]
    assert Budget(min_snr=19).misses(both) == ["output 'label' is at 0.0 dB, below 19 dB"]
    assert Budget(max_kl=0.05).spent(labels) == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("scores", (1, 5, 50), True),
        ("logits", (1, 50), True),
        ("logits", (1, 5, 4000), True),
        ("logits", (1, 1000), False),
        ("logits", (1, 5, 9), False),
        ("hidden", (1, 5, 4000), False),
    ],
)
def test_logits_are_recognized(name, shape, expected):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]>'
        "g (int64[1,5] ids) => (float[1,5,2] y) { y = Gather(table, ids) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((50, 2), "f"), "table"))
    found = logits_among({name: np.zeros(shape, "f")}, Program.of(model, Path()))
    assert bool(found) == expected
    assert Budget().or_default(found) == (Budget(max_kl=0.05) if expected else Budget(min_snr=20))


def test_progress_counts_and_estimates(monkeypatch):
    now = [progress.time.monotonic() + 0.1]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    progress.doing("idle")
    lines = []
    for _ in progress.counted("abcd", "measuring"):
        lines += [progress.status() for _ in progress.counted([0], "inner")]
        now[0] += 10
    assert lines[0].startswith("measuring:") and "0/4" in lines[0]
    assert "1/4 [00:10<00:30" in lines[1]
    assert progress.status() == "idle"
