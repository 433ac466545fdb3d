"""Whatever inference says of a value must hold on every run, at sizes 0 and 1 too."""

import itertools
import math
import random

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as failures

from qpasses.graph.contents import contents
from qpasses.graph.inference.engine import Inference
from qpasses.graph.sizes import dims
from qpasses.model.normalize import to_ir
from qpasses.model.stored import read
from qpasses.testing import parse_model

LARGEST = 2**63 - 1
BOUNDS = [0, 1, 2, 5, -1, -2, -5, LARGEST, -LARGEST]
REFUSED = (failures.Fail, failures.InvalidArgument, failures.RuntimeException)


class Chain:
    """A random graph over tensors of rank 3 and one-element vectors of sizes."""

    def __init__(self, seed):
        self.rng, self.lines = random.Random(seed), []
        self.tensors, self.sizes = ["x", "z"], []
        self.measure()
        for _ in range(6):
            self.rng.choice([self.measure, self.calculate, self.transform, self.transform])()

    def add(self, text):
        self.lines.append(f"v{len(self.lines)} = {text}")
        return f"v{len(self.lines) - 1}"

    def ints(self, *numbers):
        return self.add(f"Constant<value_ints = {list(numbers)}>()")

    def size(self, numbers=(0, 1, 2, 3, -1)):
        computed = self.rng.random() < 0.6
        return self.rng.choice(self.sizes) if computed else self.ints(self.rng.choice(numbers))

    def sizes_for(self, count, numbers):
        return self.add(f"Concat<axis=0>({', '.join(self.size(numbers) for _ in range(count))})")

    def measure(self):
        shape = self.add(f"Shape({self.rng.choice(self.tensors)})")
        self.sizes.append(self.add(f"Gather({shape}, {self.ints(self.rng.randrange(-3, 3))})"))

    def calculate(self):
        op = self.rng.choice(["Add", "Sub", "Mul", "Min", "Max", "Div", "Mod", "Less", "Equal"])
        left = self.size()
        right = self.ints(self.rng.choice([2, 3, -2])) if op in ("Div", "Mod") else self.size()
        result = self.add(f"{op}({left}, {right})")
        self.sizes.append(self.add(f"Cast<to=7>({result})"))

    def transform(self):
        pick = self.rng.choice
        x, other, axis = pick(self.tensors), pick(self.tensors), self.rng.randrange(-3, 3)
        window = f"strides=[{pick([1, 2, 3])}], " + pick(
            ["pads=[0,0]", "pads=[1,0]", "pads=[1,1]", 'auto_pad="SAME_UPPER"']
        )
        weight = "Constant<value = float[1,1,2] {1, 1}>()"
        forms = [
            lambda: f"Add({x}, {other})",
            lambda: f"MatMul({x}, {other})",
            lambda: f"Concat<axis={axis}>({x}, {other})",
            lambda: f"Transpose<perm={self.rng.sample(range(3), 3)}>({x})",
            lambda: f"ReduceSum({x}, {self.ints(axis)})",
            lambda: f"Reshape<allowzero={pick([0, 1])}>({x}, {self.sizes_for(3, [0, 1, -1, -1])})",
            lambda: f"Expand({x}, {self.sizes_for(3, [1, 1, 2])})",
            lambda: f"Tile({x}, {self.sizes_for(3, [1, 2])})",
            lambda: f"Pad({x}, {self.sizes_for(2, [0, 1, -1])}, , {self.ints(axis)})",
            lambda: f"ConstantOfShape({self.sizes_for(3, [1, 2])})",
            lambda: f"Conv<{window}>({x}, {self.add(weight)})",
            lambda: f"ConvTranspose<{window}>({x}, {self.add(weight)})",
            lambda: f"MaxPool<kernel_shape=[2], ceil_mode={pick([0, 1])}, {window}>({x})",
            lambda: self.slice(x, axis),
            lambda: self.slice(x, axis),
            lambda: self.positions(),
        ]
        self.tensors.append(self.add(pick(forms)()))

    def slice(self, x, axis):
        start, end, step = self.size(BOUNDS), self.size(BOUNDS), self.rng.choice([1, 1, 2, -1])
        return f"Slice({x}, {start}, {end}, {self.ints(axis)}, {self.ints(step)})"

    def positions(self):
        bounds = self.size(), self.size(), self.ints(self.rng.choice([1, 2, -1]))
        scalars = ", ".join(self.add(f"Squeeze({bound})") for bound in bounds)
        real = self.add(f"Cast<to=1>({self.add(f'Range({scalars})')})")
        return f"Unsqueeze({real}, {self.ints(0, 1)})"

    def model(self):
        body = "\n".join(self.lines)
        model = parse_model(f"g (float[a,1,b] x, float[a,1,c] z) => () {{ {body} }}")
        computed = [node.output[0] for node in model.graph.node if node.op_type != "Constant"]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, computed))
        return model


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.enable_mem_reuse = False
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_agrees(claim, actual, symbols):
    """A symbol seen for the first time takes the value that makes the claim true, if any."""
    terms = {(): claim} if isinstance(claim, int) else claim.terms
    unbound = [monomial for monomial in terms if not set(monomial) <= symbols.keys()]
    rest = actual - sum(
        factor * math.prod(symbols[name] for name in monomial)
        for monomial, factor in terms.items()
        if monomial not in unbound
    )
    if not unbound:
        assert rest == 0, f"{claim} is {actual} with {symbols}"
    elif len(unbound) == len(unbound[0]) == 1:
        symbols[unbound[0][0]], remainder = divmod(rest, terms[unbound[0]])
        assert symbols[unbound[0][0]] >= 0 and not remainder, f"{claim} is {actual}"


def joins_what_does_not_fit(node, real):
    """ONNX forbids this; onnxruntime lets it pass where a part is empty."""
    if node is None or node.op_type != "Concat":
        return False
    axis = node.attributes["axis"].value
    return (
        len({tuple(np.delete(real[part].shape, axis)) for part in node.inputs if part in real}) > 1
    )


def check_facts(proto):
    """Compare facts with runs at many sizes; give the number of runs that onnxruntime made."""
    model, runs = to_ir(read(proto)), 0
    Inference().infer_model(model)
    try:
        session = session_of(proto)
    except REFUSED:
        return 0
    for a, b, c in itertools.product([1, 2], [0, 1, 3, 4], [1, 3]):
        feeds = {"x": np.ones((a, 1, b), np.float32), "z": np.ones((a, 1, c), np.float32)}
        try:
            arrays = [*feeds.values(), *session.run(None, feeds)]
        except REFUSED:
            continue
        runs, symbols = runs + 1, {}
        real = dict(zip([*model.graph.inputs, *model.graph.outputs], arrays, strict=True))
        for value, array in real.items():
            if joins_what_does_not_fit(value.producer(), real):
                break
            assert value.dtype.numpy() == array.dtype
            for claims, actual in ((dims(value), array.shape), (contents(value), array.flat)):
                for claim, number in zip(claims, actual, strict=True) if claims else ():
                    assert_agrees(claim, int(number), symbols)
    return runs


@pytest.mark.parametrize("batch", range(6))
def test_facts_hold_on_random_graphs(batch):
    seeds = range(batch * 50, batch * 50 + 50)
    assert sum(check_facts(Chain(seed).model()) for seed in seeds) > 200
