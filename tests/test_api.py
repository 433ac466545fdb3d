import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import qpasses
from qpasses.testing import parse_model
from tests.support.command import WITH_A_NO_OP, operators, saved


def test_every_kind_of_source_gives_the_same_bytes_and_is_left_unchanged(tmp_path):
    proto = parse_model(WITH_A_NO_OP)
    graph = ir.from_proto(parse_model(WITH_A_NO_OP))
    sources = [proto, graph, saved(tmp_path / "in.onnx"), str(tmp_path / "in.onnx")]
    results = {qpasses.optimize(source).to_proto().SerializeToString() for source in sources}
    assert len(results) == 1
    assert proto == parse_model(WITH_A_NO_OP)
    assert [node.op_type for node in graph.graph] == ["Identity", "Relu"]


def test_a_result_can_be_saved_and_printed_nothing(tmp_path, capfd):
    sample = {"x": np.array([[-1, 0, 1, 2]], np.float32)}
    result = qpasses.optimize(parse_model(WITH_A_NO_OP), target="onnxruntime", inputs=[sample])
    result.save(tmp_path / "out.onnx")
    assert operators(tmp_path / "out.onnx") == ["Relu"]
    assert onnx.load(tmp_path / "out.onnx") == result.to_proto()
    assert capfd.readouterr() == ("", "")


def test_one_name_may_stand_for_a_list_of_one():
    assert not qpasses.optimize(parse_model(WITH_A_NO_OP), disable="drop_identity").report["rules"]


def test_failures_share_a_base_class(tmp_path):
    with pytest.raises(qpasses.QpassesError) as raised:
        qpasses.optimize(tmp_path / "absent.onnx")
    assert raised.value.exit_code == 3


def test_threads_do_not_disturb_each_other():
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(qpasses.optimize, [parse_model(WITH_A_NO_OP)] * 3))
    assert [one.report["validation"]["status"] for one in results] == ["exact"] * 3


def test_a_script_needs_no_main_guard(tmp_path):
    saved(tmp_path / "in.onnx")
    script = tmp_path / "script.py"
    script.write_text("import qpasses\nprint(qpasses.optimize('in.onnx').report['rules'])")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("{'drop_identity': 1}\n", "")


def test_the_module_answers_for_its_version_without_importing_onnx():
    command = [sys.executable, "-X", "importtime", "-m", "qpasses", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"qpasses {qpasses.__version__}\n"
    assert "onnx" not in done.stderr


def test_a_first_call_leaves_the_collector_as_it_was():
    script = """import gc, qpasses
try:
    qpasses.inspect("absent.onnx")
except qpasses.InvalidModelError:
    print(gc.isenabled(), gc.get_freeze_count())"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"True", b"0"]
