import json
from pathlib import Path

import onnx
import pytest

from tests.support.command import operators, saved
from tools.example_model import write_example

WRONG_RULE = '''
from qpasses.rewrite import EXACT, rule

@rule(lambda op, x: op.Relu(x), numerics=EXACT)
def relu_is_abs(b, x):
    """Wrong for negative numbers."""
    return b.Abs(x)
'''


def report():
    return json.loads(Path("report.json").read_text())


def test_the_report_has_the_fixed_keys(optimize):
    assert optimize("--report", "report.json").code == 0
    assert report()["validation"]["status"] == "exact"
    assert report()["rules"] == {"drop_identity": 1}
    for side, file, ops in [("before", "in", ["Identity", "Relu"]), ("after", "out", ["Relu"])]:
        assert report()[side]["nodes"] == len(ops)
        assert report()[side]["ops"] == dict.fromkeys(ops, 1)
        assert report()[side]["bytes"] == Path(f"{file}.onnx").stat().st_size


def test_piped_output_is_plain_and_fits_a_screen(optimize):
    out = optimize().out
    assert "drop_identity 1" in out
    assert "Validation: exact;" in out
    assert "\x1b" not in out
    assert len(out.splitlines()) <= 24


@pytest.mark.parametrize(("no_color", "colored"), [("", True), ("1", False)])
def test_a_terminal_gets_color_unless_it_says_no(optimize, monkeypatch, no_color, colored):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    assert ("\x1b[" in optimize().out) == colored


def test_quiet_prints_nothing(optimize):
    assert optimize("--quiet") == (0, "", "")


def test_benchmark_gives_a_ratio_within_its_spread(optimize):
    out = optimize("--benchmark", "--report", "report.json").out
    timing = report()["benchmark"]
    assert timing["low"] <= timing["speedup"] <= timing["high"]
    assert f"Speed: {timing['speedup']:.2f}x" in out


def test_generic_says_when_the_onnxruntime_target_would_help(optimize):
    write_example(Path("in.onnx"))
    assert "try --target onnxruntime" in optimize().out
    out = optimize("--target", "onnxruntime", "--report", "report.json").out
    assert "try --target" not in out
    assert report()["before"]["integer_layers"] < report()["after"]["integer_layers"] == 10


def test_no_verify_says_skipped(optimize):
    optimize("--no-verify", "--report", "report.json")
    assert report()["validation"]["status"] == "skipped"


@pytest.mark.parametrize(
    "flags", [("--disable", "drop-identity"), ("--only", "remove_dead_code"), ("--keep", "copy")]
)
def test_a_rewrite_can_be_held_back(optimize, flags):
    assert optimize(*flags).code == 0
    assert operators("out.onnx") == ["Identity", "Relu"]


@pytest.mark.parametrize(
    ("flag", "typo", "meant"),
    [
        ("--target", "onnxruntme", "onnxruntime"),
        ("--only", "drop_identiy", "drop_identity"),
        ("--disable", "dropidentity", "drop_identity"),
        ("--why", "drop_identiy", "drop_identity"),
        ("--keep", "clmp", "clamp"),
    ],
)
def test_a_typo_gets_the_nearest_name(optimize, flag, typo, meant):
    code, _, err = optimize(flag, typo)
    assert (code, err.count("\n")) == (2, 1)
    assert f"did you mean {meant}?" in err


@pytest.mark.parametrize("flags", [("--dim", "batch"), ("--input-shape", "x=a"), ("--nonsense",)])
def test_bad_flags_get_one_line(optimize, flags):
    code, _, err = optimize(*flags)
    assert (code, err.count("\n")) == (2, 1)
    assert flags[0] in err


def test_a_wrong_rule_fails_and_leaves_the_output_alone(optimize):
    Path("wrong.py").write_text(WRONG_RULE)
    Path("out.onnx").write_text("mine")
    assert optimize("--rules", "wrong.py", "--report", "report.json").code == 1
    assert Path("out.onnx").read_text() == "mine"
    assert report()["validation"]["status"] == "failed"


def test_illegal_nodes_are_listed(optimize):
    saved("in.onnx", "g (float[4] x) => (float[4] y) { [odd] y = vendor.Warp(x) }")
    code, out, err = optimize("--target", "arithmetic", "--report", "report.json")
    assert code == 4
    assert "'odd' (vendor.Warp) is not an ai.onnx operator" in err
    assert "vendor.Warp" in out
    assert [entry["node"] for entry in report()["blockers"]] == ["odd"]
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize(("path", "code"), [("no/such/report.json", 6), ("in.onnx", 2)])
def test_a_bad_report_path_is_found_before_the_work(optimize, path, code):
    assert optimize("--report", path).code == code
    assert not Path("out.onnx").exists()
    assert operators("in.onnx") == ["Identity", "Relu"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_report_that_cannot_be_written_keeps_the_output_back(optimize):
    assert optimize("--report", "/dev/full").code == 6
    assert not Path("out.onnx").exists()


def test_names_cannot_drive_the_terminal(optimize):
    model = onnx.load("in.onnx")
    model.graph.node[0].name = model.graph.node[0].output[0] = "\x1b[2J\nx"
    model.graph.node[1].input[0] = "\x1b[2J\nx"
    onnx.save(model, "in.onnx")
    _, out, err = optimize("--trace")
    assert "\x1b" not in out + err
    assert "\\x1b[2J\\nx" in err


def test_trace_shows_before_and_after(optimize):
    assert optimize("--trace").err.splitlines() == [
        "drop_identity at node 'copy' (Identity)",
        "  - same = Identity(x)",
        "  + same is x",
    ]


def test_why_gives_the_refusal(optimize):
    saved("in.onnx", "g (float[4] x) => (float[4] y) { [copy] y = Identity(x) }")
    assert optimize("--why", "drop_identity,fold_symmetric_zero_points").err.splitlines() == [
        "drop_identity declined at node 'copy' (Identity): a graph output needs a node of its own",
        "fold_symmetric_zero_points matched no node, or does not run under these options",
    ]
