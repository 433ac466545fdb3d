"""Optimize ONNX's own operator tests, and check that each still gives its expected values.

A test counts if onnxruntime passes it unoptimized. Each is tried as it is, with all inputs made
constant, and with all but the first.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from qpasses.base.errors import IllegalNodesError
from qpasses.base.options import Options
from qpasses.commands.optimize import optimize_on
from qpasses.runtime.client import RunFailure, Runtime
from qpasses.runtime.program import Program


class Form(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: dict[str, Any]


@cache
def node_tests() -> list[TestCase]:
    with np.errstate(all="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda test: test.name)


def outcomes(test: TestCase, target: str, runtime: Runtime) -> Iterator[tuple[str, str]]:
    """For each form that onnxruntime gets right: `passed`, `refused` or `failed`, and why."""
    for form in _forms(test):
        if _mismatch(test, form.model, form.feeds, runtime):
            continue
        options = Options(target=target, inputs=[form.feeds])
        try:
            result = optimize_on(runtime, form.model, options).to_proto()
            fault = _mismatch(test, result, form.feeds, runtime)
        except IllegalNodesError:
            yield "refused", form.name
            continue
        except Exception as error:
            fault = repr(error)
        yield ("failed", f"{form.name}: {fault}") if fault else ("passed", form.name)


def _forms(test: TestCase) -> Iterator[Form]:
    assert test.model is not None and test.data_sets is not None
    names = [one.name for one in test.model.graph.input]
    feeds = dict(zip(names, map(_as_numpy, test.data_sets[0][0]), strict=True))
    yield Form("as it is", test.model, feeds)
    tensors = [one.name for one in test.model.graph.input if one.type.HasField("tensor_type")]
    for name, frozen in (("all constant", tensors), ("all but one constant", tensors[1:])):
        if frozen:
            left = {one: feeds[one] for one in names if one not in frozen}
            yield Form(name, _with_constants(test.model, {one: feeds[one] for one in frozen}), left)


def _with_constants(model: onnx.ModelProto, arrays: dict[str, Any]) -> onnx.ModelProto:
    changed = deepcopy(model)
    changed.ir_version = max(changed.ir_version, 4)
    del changed.graph.input[:]
    changed.graph.input.extend(one for one in model.graph.input if one.name not in arrays)
    changed.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()
    )
    return changed


def _mismatch(
    test: TestCase, model: onnx.ModelProto, feeds: dict[str, Any], runtime: Runtime
) -> str | None:
    assert test.data_sets is not None
    try:
        (found,) = runtime.run(Program.of(model), [feeds])
        Runner.assert_similar_outputs(
            [_as_numpy(one) for one in test.data_sets[0][1]],
            [found[one.name] for one in model.graph.output],
            test.rtol,
            test.atol,
        )
    except (RunFailure, AssertionError, TypeError) as error:
        return " ".join(str(error).split())[:300] or "the outputs differ"
    return None


def _as_numpy(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only tests whose name has one")
    parser.add_argument("--target", dest="targets", action="append", help="default: generic")
    arguments = parser.parse_args()
    chosen = [one for one in node_tests() if any(map(one.name.count, arguments.words or ["_"]))]
    failed = False
    with Runtime() as runtime:
        for target in arguments.targets or ["generic"]:
            forms: Counter[str] = Counter()
            counted = set()
            for test in chosen:
                for outcome, detail in outcomes(test, target, runtime):
                    forms[outcome] += 1
                    counted.add(test.name)
                    if outcome == "failed":
                        print(f"{test.name}, {target}, {detail}", flush=True)
            tally = ", ".join(f"{count} {outcome}" for outcome, count in sorted(forms.items()))
            print(f"{target}: {len(counted)} of {len(chosen)} tests count; of their forms {tally}")
            failed |= "failed" in forms
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
