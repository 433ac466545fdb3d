"""What folding computes with numpy has the bits that onnxruntime gives."""

import numpy as np
import pytest

from qpasses.graph.inference.engine import Inference
from qpasses.model.normalize import to_ir
from qpasses.model.stored import read
from qpasses.runtime.client import Runtime
from qpasses.testing import parse_model
from qpasses_rules.common.running import compute
from qpasses_rules.simplify.evaluation import evaluate

CONSTANTS = """
    float[5,67] a = {...}, float[67] b = {...}, float[333] scale = {...}, double[40] d = {...},
    float[8] edges = {0.5, 1.5, -2.5, -0.0, 0.0, 1e-42, 3e38, 65520}, float[2] large = {300, -1},
    int32[5,67] i = {...}, int32[67] j = {...}, int64[2] wide = {9007199791611905, -16777217},
    bool[2] p = {1, 0}, bool[2,1] q = {1, 0}, int64[2] shape = {2, 1}, int64[1] last = {-1},
    int64[1] far = {-100}, int64[1] two = {2}, int64 low = {7}, int64 high = {-3},
    int64 step = {-4}
"""
BINARY = ["Add", "Sub", "Mul", "Div", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
NODES = [
    *(f"{op}({pair})" for op in BINARY for pair in ("a, b", "i, j")),
    *(f"{op}(edges)" for op in ("Abs", "Ceil", "Floor", "Neg", "Round")),
    *(f"{op}(p, q)" for op in ("And", "Or", "Xor")),
    *(f"Cast<to={to}>({x})" for x in ("i", "wide", "p") for to in (1, 2, 3, 6, 9, 11)),
    "Sqrt(scale)", "Not(p)", "Cast<to=9>(edges)", "Cast<to=1>(d)", "Cast<to=6>(large)",
    "Range(low, high, step)", "Tile(a, shape)", "Expand(b, shape)", "Transpose(a)",
    "Gather<axis=-1>(a, last)", "Gather(b, low)", "Where(q, large, large)", "Flatten<axis=0>(a)",
    "Slice(b, far, far, last, last)", "Slice(b, last, far, last, last)",
    "Slice(a, two, last, last, two)", "ConstantOfShape(shape)", "Concat<axis=-1>(b, edges)",
]  # fmt: skip


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as child:
        yield child


def node_and_result(text):
    proto = parse_model(f"g () => (float[] z) <{CONSTANTS}> {{ y = {text}  z = Cast<to=1>(y) }}")
    model = to_ir(read(proto))
    Inference().infer_model(model)
    node = model.graph[0]
    return node, evaluate(node)


@pytest.mark.parametrize("text", NODES)
def test_numpy_agrees_with_onnxruntime(text, runtime):
    node, (ours,) = node_and_result(text)
    ((theirs,),) = compute([node], runtime)
    np.testing.assert_array_equal(ours, theirs, strict=True)
    assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize("text", ["Cast<to=2>(large)", "Exp(a)", "Cast<to=10>(a)"])
def test_what_may_differ_is_left_to_onnxruntime(text):
    assert node_and_result(text)[1] is None


def test_one_node_that_cannot_run_does_not_spoil_its_batch(runtime):
    bad, good = (node_and_result(text)[0] for text in ("Gather(large, low)", "Exp(large)"))
    good.outputs[0].name = "other"
    assert [result is None for result in compute([bad, good], runtime)] == [True, False]
