"""A short run of `tools.fuzz`, and models on which long runs have failed."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from onnx_ir import Value

import qpasses
from qpasses.rewrite import EXACT, Builder, rule
from qpasses.rewrite.library import Library
from qpasses.runtime.client import Runtime
from qpasses.testing import parse_model
from tools.fuzzing.generator import generate
from tools.fuzzing.properties import Fault, check
from tools.fuzzing.shrinking import shrink

TARGETS = [target.name for target in Library.installed().targets]


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as shared:
        yield shared


@pytest.mark.parametrize("seed", range(22))
def test_a_random_model_validates_settles_and_repeats(seed, runtime):
    example = generate(seed, runtime, from_cases=False)
    assert check(example, "onnxruntime", runtime) is not None
    check(example, TARGETS[seed % len(TARGETS)], runtime)


def test_results_do_not_depend_on_the_hash_seed():
    def digests(hash_seed):
        targets = [f"--target={name}" for name in ("onnxruntime", "arithmetic", "integer")]
        return subprocess.run(
            [sys.executable, "-m", "tools.fuzz", "--count=4", "--no-cases", "--digests", *targets],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            check=True,
        ).stdout

    assert digests("1") == digests("2")


@rule(lambda op, x: op.Relu(x), numerics=EXACT)
def relu_as_abs(b: Builder, x: Value) -> Value:
    """A planted bug."""
    return b.Abs(x)


def test_a_planted_bug_is_found_and_shrunk_to_its_node(runtime):
    def fails(example):
        try:
            check(example, "generic", runtime)
        except Fault:
            return True
        return False

    examples = (generate(seed, runtime, from_cases=False) for seed in range(40))
    with_relu = (one for one in examples if any(node.op_type == "Relu" for node in one.nodes))
    planted = (replace(one, options={"rules": [relu_as_abs]}) for one in with_relu)
    smallest = shrink(next(filter(fails, planted)), fails)
    assert [node.op_type for node in smallest.nodes] == ["Relu"]


def test_lowering_into_a_subgraph_repeats():
    model = parse_model(
        """g (float[5,1,4] x) => (float[5,1,1,2] y)
          <uint8[1,4,8] w = {...}, uint8[1,2,8] r = {...}, float[1] s = {0.01}, uint8[1] z = {9}> {
          y = com.microsoft.DynamicQuantizeLSTM<hidden_size = 2, direction = "forward">(
            x, w, r, "", "", "", "", "", s, z, s, z)
        }"""
    )
    results = [qpasses.optimize(model, target="standard", verify=False) for _ in range(6)]
    assert len({result.to_proto().SerializeToString() for result in results}) == 1


def test_a_node_with_two_objections_settles():
    model = parse_model(
        """g (uint8[1,2,n] x, uint8 z) => (int32[1,3,n] y) <uint8[3,2,1] w = {...}> {
          y = ConvInteger(x, w, z)
        }"""
    )
    assert qpasses.optimize(model, target="migraphx").report["validation"]["status"] == "exact"
