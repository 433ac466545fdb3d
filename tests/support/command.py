"""Run the command line in this process."""

from typing import NamedTuple

import onnx

from qpasses.cli.main import main
from qpasses.testing import parse_model

WITH_A_NO_OP = """g (float[batch, 4] x) => (float[batch, 4] y) {
  [copy] same = Identity(x)
  [clamp] y = Relu(same)
}"""


class Finished(NamedTuple):
    code: int
    out: str
    err: str


def run_command(capsys, *words):
    code = main([str(word) for word in words])
    return Finished(code, *capsys.readouterr())


def saved(path, text=WITH_A_NO_OP, opset=21):
    onnx.save(parse_model(text, opset), path)
    return path


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]
