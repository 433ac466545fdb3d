"""What the terminal and the page make of a report, and where the marks of a drawing lie."""

import itertools
import re

import pytest

from qpasses.report import terminal
from qpasses.report.page import document, plot
from qpasses.report.page.drawing import drawing

TIMING = {"speedup": 2.0, "low": 1.9, "high": 2.1, "rounds": 9, "before_ms": 8, "after_ms": 4}
QUANTIZED = {
    "model": "float.onnx",
    "target": "onnxruntime",
    "before": {"nodes": 9, "bytes": 4_000_000, "ops": {"MatMul": 9}},
    "after": {"nodes": 9, "bytes": 1_000_000, "ops": {"MatMulNBits": 9}},
    "validation": {"status": "close", "summary": "within bounds", "notes": ["A note."]},
    "outputs": [
        *({"name": f"present{at}", "snr_db": 9.0} for at in range(60)),
        {"name": "logits", "snr_db": 18.0, "kl": 0.04},
    ],
    "layers": [
        {"node": f"fc{at}\x1b[2J", "form": "int8", "snr_db": 30.0, "kl": 0.01 / 2**at}
        for at in range(50)
    ],
    "frontier": [
        {"speedup": 1.0, "kl": 0.0, "chosen": False},
        {"speedup": 1.8, "kl": 0.04, "chosen": True},
    ],
    "budget": {"max_kl": 0.05},
    "forms": {"int8": 50, "float": 2},
    "remarks": ["A remark."],
    "benchmark": {"steps": [TIMING | {"name": name, "shapes": {}} for name in ("prompt", "token")]},
}


def node(op, inputs, output, constants=None):
    stated = {"constants": constants or {}, "attributes": {}}
    return {"op": op, "inputs": inputs, "outputs": [output], **stated}


def test_the_terminal_shows_what_matters_on_one_screen():
    text = terminal.render(QUANTIZED)
    lines = text.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert "\x1b" not in text
    assert re.search(r"KL +SNR\nlogits +0.04 +18.0 dB\n", text)
    for words in ("A note.", "A remark.", "Speed, token: 2.00x", "int8 50", "Budget: met"):
        assert words in text


def test_the_page_leads_with_verdict_distance_speed_and_size():
    page = document.render(QUANTIZED)
    wanted = ["Budget: met", "KL 0.04", "2.00x", "25% of 4 MB", "A remark.", "A note."]
    places = [page.index(words) for words in (*wanted, "Harm by layer", "chosen: 1.80x")]
    assert places == sorted(places)


def test_a_folder_has_a_section_for_each_graph():
    page = document.render({"model": "in", "graphs": {"a.onnx": QUANTIZED, "b.onnx": QUANTIZED}})
    assert re.findall("<section><h1>(.*?)<", page) == ["a.onnx", "b.onnx"]


@pytest.mark.parametrize("ratios", [[12.0, 30.0, 47.0], [-300.0, 20.0, 300.0], [25.0]])
def test_the_worse_layer_has_the_longer_bar(ratios):
    chart = plot.harm_plot([{"node": "n", "snr_db": snr} for snr in ratios], {})
    widths = [float(bar.get("width")) for bar in chart.iter("rect")]
    assert widths == sorted(set(widths), reverse=True)
    assert widths[0] > 0


def test_a_bound_shows_under_a_dot_at_the_same_place():
    chart = plot.bound_plot([{"node": "conv", "error": 1, "bound": 1}], "codes")
    dot, bound = list(chart)[-2:]
    assert dot.get("cx") == bound.get("x1")
    assert float(bound.get("y2")) - float(bound.get("y1")) > 4 * float(dot.get("r"))
    assert {"conv", "largest error, in quantization steps"} <= set(chart.itertext())


def test_a_drawing_has_whole_constants_and_no_edge_behind_a_box():
    constant = "float[4] {0.0117647, 0.0235294, 0.0352941, 0.0470588}"
    nodes = [
        node("Mul", ["x"], "a", {"1": constant}),
        node("Neg", ["x"], "b"),
        node("Add", ["a", "b"], "c"),
        node("Sum", ["c", "x", "a"], "y"),
    ]
    picture = drawing({"nodes": nodes, "results": ["y"]}, "")
    assert constant in " ".join(" ".join(text.text for text in picture.iter("text")).split())
    for path, box in itertools.product(picture.iter("path"), picture.iter("rect")):
        x, start, turn, *_, end = map(float, re.findall(r"[\d.]+", path.get("d")))
        left, top, width, height = (float(box.get(key)) for key in ("x", "y", "width", "height"))
        assert not (left < x < left + width and start < top + height and turn > top)
        assert not (turn < top + height and end > top)


def test_a_rule_that_looks_the_same_after_is_listed_but_not_drawn():
    def example(before, after):
        sides = ({"nodes": [node(op, ["x"], op)], "results": [op]} for op in (before, after))
        return {"summary": "", "node": None, **dict(zip(("before", "after"), sides, strict=True))}

    examples = {"hidden": example("Neg", "Neg"), "shown": example("Neg", "Abs")}
    page = document.render(
        {"model": "m", "rules": dict.fromkeys(examples, 1), "examples": examples}
    )
    assert re.findall("<h3>(.*?)<", page) == ["shown"]
    assert ">hidden<" in page
