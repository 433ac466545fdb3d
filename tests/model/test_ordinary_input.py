"""Models as people have them are read, and nothing in them is lost on the way through."""

import os

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import TensorProto, helper

import qpasses
from qpasses.base.options import Options
from qpasses.commands import optimize
from qpasses.commands.job import Job
from qpasses.model import stored
from qpasses.model.normalize import to_ir
from qpasses.model.stored import read
from qpasses.model.tensors import FileTensor
from qpasses.runtime.client import Runtime
from qpasses.testing import parse_model
from tests.support.weights import holds, save, weight, with_weights


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as shared:
        yield shared


@pytest.fixture
def optimized(runtime, tmp_path):
    def validate(source, name="out.onnx", **options):
        job = Job.of(Options.of("optimize", **options), runtime)
        with optimize.optimized(source, tmp_path / name, job) as result:
            pass
        assert result.report["validation"]["status"] in ("exact", "close")
        return result.to_proto()

    return validate


def round_trip(model):
    return read(to_ir(read(model))).skeleton().whole()


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", [".onnxtxt", ".json", ".txtpb", ".pb"])
def test_each_form_is_read_and_written(optimized, tmp_path, suffix):
    optimized(save(tmp_path / f"in{suffix}"), f"out{suffix}")
    read_back = onnx.load(tmp_path / f"out{suffix}")
    arrays = [onnx.numpy_helper.to_array(tensor) for tensor in read_back.graph.initializer]
    assert [array.tobytes() for array in arrays] == [weight(0).raw_data, weight(100).raw_data]


def test_text_saved_on_windows(tmp_path):
    text = onnx.printer.to_text(parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }", 21))
    (tmp_path / "m.ONNXTXT").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read(tmp_path / "m.ONNXTXT").proto.graph.node[0].op_type == "Relu"


@pytest.mark.parametrize("data", [None, "poids é.bin"])
def test_spaces_and_letters_in_paths(optimized, tmp_path, data):
    optimized(save(tmp_path / "mes modèles" / "模型 1.onnx", data=data), "résultat 1.onnx")
    assert holds(tmp_path / "résultat 1.onnx", 0)


def test_a_hard_linked_model(optimized, tmp_path):
    os.link(save(tmp_path / "a.onnx"), tmp_path / "b.onnx")
    optimized(tmp_path / "b.onnx")


def test_a_hugging_face_cache(optimized, tmp_path):
    model = save(tmp_path / "snapshots" / "abc" / "onnx" / "model.onnx", data="model.onnx_data")
    (tmp_path / "blobs").mkdir()
    for file, blob in ((model, "1f"), (model.with_name("model.onnx_data"), "2e")):
        file.rename(tmp_path / "blobs" / blob)
        file.symlink_to(f"../../../blobs/{blob}")
    blobs = {path: path.read_bytes() for path in (tmp_path / "blobs").iterdir()}
    optimized(model)
    optimized(model, model)
    assert holds(tmp_path / "out.onnx", 0) and holds(model, 0)
    assert blobs == {path: path.read_bytes() for path in (tmp_path / "blobs").iterdir()}


def test_a_file_for_each_tensor_even_the_shapes(optimized, tmp_path):
    model = parse_model("g (float[2, 3] x) => (float[3, 2] y) { y = Reshape(x, s) }", 21)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([3, 2]), "s"))
    path = tmp_path / "m.onnx"
    onnx.save(
        model, path, save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0
    )
    optimized(path)


def test_large_constants_in_nodes_and_subgraphs(optimized, tmp_path):
    model = parse_model(
        """g (float[48, 48] x, bool c) => (float[48, 48] y) {
          k = Constant<value = float {0}>()
          y = If(c) <then_branch = t () => (float[48, 48] a) { w = Constant<value = float {0}>()
                                                              a = Add(x, w) },
                     else_branch = e () => (float[48, 48] b) { s = Mul(x, w)  b = Sub(s, k) }>
        }""",
        21,
    )
    constant, branch = model.graph.node
    constant.attribute[0].t.CopyFrom(weight(1))
    branch.attribute[0].g.node[0].attribute[0].t.CopyFrom(weight(2))
    branch.attribute[1].g.initializer.append(weight(3))
    onnx.save(model, tmp_path / "m.onnx")
    assert read(tmp_path / "m.onnx").proto.ByteSize() < 1000
    optimized(tmp_path / "m.onnx", external_data=True)


@pytest.mark.parametrize("opset", [7, 13, 25])
def test_ir_3_with_unsorted_nodes_and_stale_value_info(optimized, opset):
    model = with_weights()
    model.ir_version, model.opset_import[0].version = 3, opset
    model.graph.input.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [48, 48]) for name in "wv"
    )
    model.graph.node.reverse()
    model.graph.value_info.append(helper.make_tensor_value_info("b", TensorProto.FLOAT, [7, 7]))
    result = optimized(model)
    onnx.checker.check_model(result, full_check=True)
    assert [declared.name for declared in result.graph.input] == ["x"]


def test_a_made_up_name_never_displaces_a_real_one():
    model = parse_model("g (float[2] x) => (float[2] y) { a = Neg(x)  [Neg_1] y = Neg(a) }", 21)
    assert [node.name for node in to_ir(read(model)).graph] == ["Neg_2", "Neg_1"]


def test_a_model_saved_by_onnxruntime_that_the_checker_rejects(optimized, tmp_path):
    model = parse_model(
        """g (float[2, 3] x) => (float[2, 3] y)
          <float two = {2}, float tiny = {1e-5}, float[3] k = {1, 2, 3}, float[3] b = {0, 1, 2}> {
          mean = ReduceMean<axes = [-1]>(x)  d = Sub(x, mean)  p = Pow(d, two)
          v = ReduceMean<axes = [-1]>(p)  e = Add(v, tiny)  s = Sqrt(e)  n = Div(d, s)
          m = Mul(n, k)  y = Add(m, b)
        }""",
        13,
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    with pytest.raises(onnx.checker.ValidationError):
        onnx.checker.check_model(tmp_path / "saved.onnx")
    optimized(tmp_path / "saved.onnx")


def with_sparse(nodes):
    model = parse_model(f"g (float[2, 3] x) => (float[2, 3] y) {{ {nodes} }}", 21)
    values = helper.make_tensor("s", TensorProto.FLOAT, [2], [5, 7])
    indices = helper.make_tensor("i", TensorProto.INT64, [2, 2], [0, 1, 1, 2])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 3]))
    return model


def test_a_sparse_initializer_stays_sparse(optimized):
    model = with_sparse("a = Identity(x)  y = Add(a, s)")
    assert optimized(model).graph.sparse_initializer == model.graph.sparse_initializer
    dense = to_ir(read(model)).graph.initializers["s"].const_value.numpy()
    assert dense.tolist() == [[0, 5, 0], [0, 0, 7]]


def test_an_output_of_maps(optimized):
    model = parse_model(
        """g (float[2, 2] x) => (seq(map(int64, float)) y) {
          a = Identity(x)
          y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(a)
        }""",
        21,
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    model.graph.output[0].type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField(
        "shape"
    )
    assert optimized(model).graph.output == model.graph.output


def test_nothing_is_lost(capfd):
    model = with_sparse("[first] a = Add(x, s)  [second] b = Mul(a, k)  [third] y = local.f(b, w)")
    graph = model.graph
    for node in graph.node[:2]:
        node.ClearField("domain")  # The parser sets it to its default.
    graph.initializer.extend(
        [helper.make_tensor("k", TensorProto.INT8, [], b"\1", True), weight(0)]
    )
    graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.FLOAT, [2, 3]))
    graph.input[0].type.denotation = "IMAGE"
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    graph.quantization_annotation.add(tensor_name="a").quant_parameter_tensor_names.add(
        key="SCALE_TENSOR", value="k"
    )
    graph.node[2].attribute.extend([
        helper.make_attribute("blob", b"\xff\0"),
        helper.make_attribute("sparse", graph.sparse_initializer[0]),
        helper.make_attribute("table", weight(1)),
    ])  # fmt: skip
    function = model.functions.add(domain="local", name="f", input=["p", "q"], output=["r"])
    function.node.append(helper.make_node("Constant", [], ["r"], "inner", value=weight(2)))
    model.producer_name, model.domain, model.model_version = "maker", "org.example", 3
    parts = [model, graph, function, graph.node[0], graph.input[0], graph.output[0]]
    for part in (*parts, *graph.initializer, *graph.value_info):
        part.doc_string = "words"
        part.metadata_props.add(key="key", value="value")
    again = round_trip(model)
    del again.graph.value_info[:3]  # Those of the initializers, which the IR adds.
    assert again == model
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("embedded", [0, 2**24], ids=["spilled", "embedded"])
def test_a_model_in_memory_is_left_unchanged(optimized, monkeypatch, embedded):
    monkeypatch.setattr(stored, "_EMBEDDED_BYTES", embedded)
    proto = with_weights()
    model = ir.from_proto(with_weights())
    tensors = [value.const_value for value in model.graph.initializers.values()]
    assert optimized(proto) == optimized(model)
    assert proto == with_weights() and ir.to_proto(model) == ir.to_proto(ir.from_proto(proto))
    assert tensors == [value.const_value for value in model.graph.initializers.values()]


def test_a_snapshot_reads_no_weight(tmp_path, monkeypatch):
    monkeypatch.delattr(FileTensor, "read")
    snapshot = read(to_ir(read(save(tmp_path / "m.onnx"))))
    assert snapshot.proto.ByteSize() < 1000 and snapshot.folder == tmp_path.resolve()


@pytest.mark.parametrize("load", [str, ir.load])
@pytest.mark.parametrize("data", [None, "weights.bin"])
def test_a_result_outlives_its_input(tmp_path, load, data):
    result = qpasses.optimize(load(save(tmp_path / "in.onnx", data=data)), verify=False)
    for file in tmp_path.iterdir():
        file.unlink()
    result.save(tmp_path / "out.onnx")
    assert holds(tmp_path / "out.onnx", 0) and (tmp_path / "out.onnx.data").exists() == bool(data)
    assert result.to_proto().graph.initializer == with_weights().graph.initializer
