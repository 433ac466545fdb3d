"""A short run of `tools.fuzz`."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from onnx_ir import Value

from qpasses.rewrite import EXACT, Builder, rule
from qpasses.rewrite.library import Library
from qpasses.runtime.client import Runtime
from tools.fuzzing.generator import generate
from tools.fuzzing.properties import Fault, check
from tools.fuzzing.shrinking import shrink

TARGETS = [target.name for target in Library.installed().targets]


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as shared:
        yield shared


@pytest.mark.parametrize("seed", range(40))
def test_a_random_model_validates_settles_and_repeats(seed, runtime):
    example = generate(seed, runtime, from_cases=False)
    assert check(example, "onnxruntime", runtime) is not None
    check(example, TARGETS[seed % len(TARGETS)], runtime)


def test_results_do_not_depend_on_the_hash_seed():
    def digests(hash_seed):
        targets = [f"--target={name}" for name in ("onnxruntime", "arithmetic", "integer")]
        return subprocess.run(
            [sys.executable, "-m", "tools.fuzz", "--count=6", "--no-cases", "--digests", *targets],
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
