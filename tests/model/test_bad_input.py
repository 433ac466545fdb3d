"""What is not a valid model gets exit 3 and one line that names the file and the cause."""

import onnx
import pytest
from onnx import TensorProto, helper

import qpasses
from qpasses.model import limits
from qpasses.rewrite import EXACT, graph_pass
from qpasses.testing import parse_model
from tests.support.command import run_command
from tests.support.weights import save, with_weights

WHOLE = with_weights().SerializeToString()


@pytest.fixture
def refused(capsys, tmp_path):
    def check(path, cause):
        if isinstance(path, onnx.ModelProto):
            encoded, path = path.SerializeToString(), tmp_path / "in.onnx"
            path.write_bytes(encoded)
        before = set(tmp_path.iterdir())
        code, _, error = run_command(capsys, "optimize", path, tmp_path / "out.onnx", "--no-verify")
        assert (code, error.count("\n")) == (3, 1)
        assert error.startswith(f"qpasses: {path}: ") and cause in error
        assert set(tmp_path.iterdir()) == before

    return check


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.onnx", b"", "empty"),
        ("m.onnx", WHOLE[:-5000], "cut short"),
        ("m.onnx", WHOLE[:2], "no graph"),
        ("m.onnx", b"\n<!DOCTYPE html><html>", "web page"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.ort", b"\x14\0\0\0ORTM\0\0", ".ort file"),
        ("m.onnx", b"PK\3\4....", "zip archive"),
        ("m.onnx", b"hello, world", "not an ONNX model"),
        ("m.onnxtxt", b"<ir_version: 9> g (float[2] x => ", "onnxtxt form"),
        ("m.onnxtxt", b"g (float[99999999999999999999] x) => () {}", "onnxtxt form"),
        ("m.json", b'{"architectures": ["BertModel"]}', "json form"),
        ("m.json", b"[" * 100_000, "nested too deeply"),
        ("m.json", b"3", "json form"),
        ("m.json", WHOLE, "json form"),
        ("m.txtpb", b"graph {", "textproto form"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model(refused, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    refused(tmp_path / name, cause)


def test_no_file(refused, tmp_path):
    refused(tmp_path / "absent.onnx", "no such file")
    refused(tmp_path, "")


def test_absent_or_short_external_data(refused, tmp_path):
    path, data = save(tmp_path / "m.onnx", data="weights.bin"), tmp_path / "weights.bin"
    data.write_bytes(data.read_bytes()[:-1])
    refused(path, "'weights.bin' is cut short")
    data.unlink()
    refused(path, "'weights.bin' is missing")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("location", "../weights.bin", "outside the model's folder"),
        ("location", "a/../../weights.bin", "outside the model's folder"),
        ("location", "{outside}", "outside the model's folder"),
        ("location", "link", "link that leads outside"),
        ("location", "", "not a file name"),
        ("offset", "-1", "offset '-1'"),
        ("length", "12", "length '12'"),
    ],
)
def test_a_bad_reference(refused, tmp_path, key, value, cause):
    path = save(tmp_path / "inner" / "m.onnx", data="weights.bin")
    outside = tmp_path / "weights.bin"
    outside.write_bytes(bytes(2**16))
    path.with_name("link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    (entry,) = (one for one in model.graph.initializer[0].external_data if one.key == key)
    entry.value = value.format(outside=outside)
    path.write_bytes(model.SerializeToString())
    refused(path, cause)


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("a = Add(x, y)  y = Relu(a)", "a cycle through the Add node of 'a'"),
        ("y = Add(x, ghost)", "reads 'ghost', which nothing defines"),
        ("a = Relu(x)", "gives its output 'y'"),
        ("y = Relu(x)  y = Neg(x)", "defines 'y' a second time"),
        ("y = Add(x)", "has 1 inputs, and needs 2"),
        ("y = Relu(x, x)", "takes at most 1"),
        ("y = Where(x, , x)", "leaves input 1 blank"),
        ("y, z = Relu(x)", "has 2 outputs"),
        ("y = Cast(x)", "lacks the attribute 'to'"),
        ('y = Softmax<axis="last">(x)', "gives 'axis' as string, not int"),
        ("a = Cast<to = 11>(x)  y = Cast<to = -1>(a)", "Cast"),
        ("a = Transpose<perm = [7]>(x)  y = Transpose<perm = [7]>(a)", "perm"),
        ("y = ReduceMean<axes = [0]>(x)", "'axes', which it does not take at opset 21"),
        ("y = Constant()", "has 0 values"),
        ("y = com.microsoft.MatMulNBits(x, x, x)", "lacks the attribute 'K'"),
        ("y = com.microsoft.QLinearAdd(x, x)", "needs 7"),
        (
            "y = If(x) <then_branch = t () => (float[2] a) { a = Neg(y) },"
            " else_branch = e () => (float[2] b) { b = Neg(x) }>",
            "a cycle",
        ),
    ],
)
def test_a_malformed_graph(refused, nodes, cause):
    refused(parse_model(f"g (float[2] x) => (float[2] y) {{ {nodes} }}", 21), cause)


def test_no_opset(refused):
    model = with_weights()
    model.ClearField("opset_import")
    refused(model, "imports none")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [4], "raw_data": bytes(15)}, "holds 15 bytes"),
        ({"dims": [2000], "raw_data": bytes(7999)}, "holds 7999 bytes"),
        ({"dims": [4], "float_data": [1, 2]}, "holds 2 values"),
        ({"dims": [2**20, 2**20]}, "holds 0 values"),
        ({"dims": [-1]}, "impossible shape"),
        ({"dims": [0, 2**62]}, "impossible shape"),
        ({"dims": [1] * 65, "float_data": [1]}, "65 dimensions"),
        ({"data_type": 99}, "unknown element type"),
    ],
)
def test_a_tensor_that_does_not_fit_its_shape(refused, fields, cause):
    model = with_weights()
    model.graph.initializer.add(**{"name": "bad", "data_type": TensorProto.FLOAT} | fields)
    refused(model, cause)


def calling(bodies):
    """Function number i calls those that bodies[i] lists; the graph calls the first."""
    model = parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }", 21)
    model.graph.node[0].CopyFrom(helper.make_node("f0", ["x"], ["y"], domain="local"))
    model.opset_import.add(domain="local", version=1)
    for number, callees in enumerate(bodies):
        calls = [
            helper.make_node(f"f{callee}", ["x"], [f"v{at}"], domain="local")
            for at, callee in enumerate(callees)
        ]
        nodes = [*calls, helper.make_node("Relu", ["x"], ["y"])]
        model.functions.append(
            helper.make_function("local", f"f{number}", ["x"], ["y"], nodes, model.opset_import)
        )
    return model


def test_functions_that_never_end(refused):
    refused(calling([[1], [0]]), "calls itself")
    refused(calling([[at + 1] for at in range(limits.MAX_CALL_DEPTH)] + [[]]), "nested more than")
    refused(calling([[at + 1] * 2 for at in range(40)] + [[]]), "stand for more than")


def nested_ifs(depth):
    body = "y0 = Relu(x)"
    for level in range(1, depth + 1):
        body = (
            f"y{level} = If(c) <then_branch = t () => (float[2] y{level - 1}) {{ {body} }},"
            f" else_branch = e () => (float[2] n{level}) {{ n{level} = Neg(x) }}>"
        )
    header = '<ir_version: 10, opset_import: ["": 21]>'
    return f"{header} g (float[2] x, bool c) => (float[2] y{depth}) {{ {body} }}"


@pytest.mark.parametrize("depth", [limits.MAX_NESTING + 1, 50, 500])
def test_nesting_beyond_the_limit(refused, tmp_path, depth):
    (path := tmp_path / "m.onnxtxt").write_text(nested_ifs(depth))
    refused(path, "nested")


def test_nesting_beyond_the_limit_in_memory():
    model = with_weights()
    graph = model.graph
    for _ in range(60):
        graph = graph.node.add().attribute.add(type=onnx.AttributeProto.GRAPH).g
    with pytest.raises(qpasses.InvalidModelError):
        qpasses.optimize(model)


def test_an_input_that_is_replaced_during_the_run(tmp_path):
    @graph_pass(numerics=EXACT)
    def meddle(editor):
        """Stand for another program."""
        save(tmp_path / "new.onnx", seed=1).replace(tmp_path / "m.onnx")

    with pytest.raises(qpasses.InvalidModelError, match="changed while"):
        qpasses.optimize(save(tmp_path / "m.onnx"), rules=[meddle], verify=False)


def test_nesting_at_the_limit(capsys, tmp_path):
    (path := tmp_path / "m.onnxtxt").write_text(nested_ifs(limits.MAX_NESTING))
    assert run_command(capsys, "optimize", path, tmp_path / "out.onnx", "--no-verify").code == 0


@pytest.mark.parametrize(
    ("dims", "index", "cause"), [([2**20] * 2, 0, "stand for more than"), ([4], 4, "out of range")]
)
def test_a_bad_sparse_tensor(refused, dims, index, cause):
    model = with_weights()
    values = helper.make_tensor("s", TensorProto.FLOAT, [1], [1])
    indices = helper.make_tensor("i", TensorProto.INT64, [1], [index])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, dims))
    refused(model, cause)
