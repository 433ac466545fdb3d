"""Our quick edits leave the graph as onnx-ir's own do."""

import onnx_ir as ir

from qpasses.graph import fast_edits
from qpasses.testing import parse_model

TEXT = """g (float[2] x) => (float[2] b, float[2] c, float[2] b) {
  a = Neg(x)  b = Add(a, a)  c = Mul(a, x)  d = Relu(x)
}"""


def state(graph):
    values = [*graph.inputs, *(node.outputs[0] for node in graph)]
    uses = [[(use.node.op_type, use.idx) for use in value.uses()] for value in values]
    return ir.to_proto(graph), uses, [value.is_graph_output() for value in values]


def test_each_edit_agrees_with_onnx_ir():
    ours, theirs = (ir.from_proto(parse_model(TEXT, 21)).graph for _ in range(2))
    _, add, mul, relu = ours
    fast_edits.set_input(mul, 0, ours.inputs[0])
    fast_edits.replace_output(add.outputs[0], relu.outputs[0])
    ours.outputs.pop(0)  # Someone else's edit moves the rest.
    fast_edits.replace_output(relu.outputs[0], mul.outputs[0])
    fast_edits.clear_inputs(add)
    fast_edits.remove(add)

    _, add, mul, relu = theirs
    mul.replace_input_with(0, theirs.inputs[0])
    theirs.outputs[:] = [mul.outputs[0]] * 2
    theirs.remove(add, safe=True)
    assert state(ours) == state(theirs)
