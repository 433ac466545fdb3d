"""Start from a rule's own test case, changed a little: most are then a near miss of its pattern."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qpasses.rewrite import Array
from qpasses.testing import load_cases
from qpasses.testing.cases import Case
from tools.fuzzing.draft import SAMPLES, Draft, Unfit

_CASES = Path(__file__).parents[2] / "tests" / "cases"
_SIBLINGS = (
    ("Add", "Sub", "Mul", "Div"), ("Max", "Min"), ("Relu", "Abs", "Neg", "Sigmoid"),
    ("ReduceMean", "ReduceSum", "ReduceMax"), ("MaxPool", "AveragePool"), ("And", "Or"),
    ("Equal", "Less", "Greater"), ("Softmax", "LogSoftmax"),
)  # fmt: skip


@cache
def rule_cases() -> list[Case]:
    return load_cases(_CASES)


def start_from(d: Draft, model: onnx.ModelProto) -> None:
    graph = model.graph
    for _ in range(d.one_of(0, 1, 1, 1, 2, 3)):
        d.one_of(_change_constant, _change_constant, _change_attribute, _change_node)(
            d.random, graph
        )
    d.functions += model.functions
    for stored in graph.initializer:
        d.constant(numpy_helper.to_array(stored), stored.name)
    loosened = d.one_of(None, None, 1, 2, 3, 4)
    for declared in graph.input:
        if declared.name not in d.tensors:
            d.add_input(declared.name, list(_examples(d, declared.type.tensor_type, loosened)))
    for node in graph.node:
        d.add(node)


def _change_constant(random: Random, graph: onnx.GraphProto) -> None:
    if not graph.initializer:
        return
    stored = random.choice(graph.initializer)
    array = numpy_helper.to_array(stored).copy()
    if array.size and array.dtype.kind in "iuf":
        at = random.randrange(array.size)
        old = array.flat[at].item()
        new = random.choice([0, 1, -old, old - 1, old + 1, old * 2, old * 1.001])
        with np.errstate(all="ignore"):
            array.flat[at] = np.array(float(new)).astype(array.dtype)
    if array.size == 1 and random.random() < 0.3:
        array = array.reshape([1] * random.randrange(3))
    stored.CopyFrom(numpy_helper.from_array(array, stored.name))


def _change_attribute(random: Random, graph: onnx.GraphProto) -> None:
    if not (stated := [(node, one) for node in graph.node for one in node.attribute]):
        return
    node, attribute = random.choice(stated)
    if random.random() < 0.25:
        node.attribute.remove(attribute)
    elif attribute.type == attribute.INT:
        attribute.i = random.choice([0, 1, -1, attribute.i + 1])
    elif attribute.type == attribute.FLOAT:
        attribute.f *= random.choice([0, -1, 2])
    elif attribute.ints:
        attribute.ints[:] = random.sample(list(attribute.ints), len(attribute.ints))
        attribute.ints[0] += random.choice([0, 0, 1])


def _change_node(random: Random, graph: onnx.GraphProto) -> None:
    if not graph.node:
        return
    node = random.choice(graph.node)
    family = next((one for one in _SIBLINGS if node.op_type in one), None)
    if family and random.random() < 0.6:
        node.op_type = random.choice(family)
    elif len(node.input) == 2:
        node.input.reverse()
    elif node.input[2:]:
        node.input.pop()


def _examples(d: Draft, declared: onnx.TypeProto.Tensor, loosened: int | None) -> Iterator[Array]:
    """Named axes take two sizes, and so do those whose length is `loosened`."""
    if not declared.elem_type:
        raise Unfit
    dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type)
    for at in range(SAMPLES):
        shape = [
            one.dim_value + at * (one.dim_value == loosened)
            if one.HasField("dim_value")
            else 2 + sum(one.dim_param.encode()) % 3 + at * 2
            for one in declared.shape.dim
        ]
        if np.prod(shape) > 100_000 or dtype.kind not in "biuf":
            raise Unfit
        drawn = d.numbers.integers(
            0, 256 if dtype.itemsize == 1 and dtype.kind != "b" else 2, shape
        )
        yield np.asarray(d.normal(*shape) if dtype.kind == "f" else drawn).astype(dtype)
