"""How many planted bugs each tool's check catches, with no inputs given.

    python -m tools.bench_mutations [NAME ...] [--each N] [--seed N] [--rename] [--no-peers]

Each mutant is given to `verify`, and is also made by a wrong rule within `optimize`. The rules
declare each numerics class in turn, and the target's own rules run after them.

A mutant counts if it runs, and changes an output, on the model's real inputs. Those get padding
for the mask that is ignored. A check is counted on the models that it passes against themselves.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import onnx

from qpasses import MismatchError, UnverifiedError
from qpasses.base.options import Options
from qpasses.commands.optimize import optimize_on
from qpasses.model.stored import StoredModel, read
from qpasses.runtime.client import RunFailure, Runtime
from qpasses.runtime.copies import program_of
from qpasses.validation.numerics import Numerics
from qpasses.validation.validator import Validator
from tools import corpus
from tools.mutants import KINDS, Mutant, mutants, renamed
from tools.tables import table
from tools.wrong_rules import wrong_rule

Check: TypeAlias = Callable[[StoredModel], bool]
"""Whether a candidate passes."""

_TRIES_PER_MUTANT = 6


def effective_mutants(
    stored: StoredModel, inputs: dict[str, Any], runtime: Runtime, each: int, seed: int
) -> Iterator[Mutant]:
    names = [one.name for one in stored.proto.graph.output]
    sample = {name: _padded(one) if "mask" in name else one for name, one in inputs.items()}
    (expected,) = runtime.run(program_of(stored).giving(names), [sample])

    def is_effective(mutant: Mutant) -> bool:
        try:
            (actual,) = runtime.run(program_of(mutant.model).giving(names), [sample])
        except RunFailure:
            return False
        return not all(np.array_equal(expected[name], actual[name]) for name in names)

    for kind in KINDS:
        tried = itertools.islice(mutants(stored, kind, seed), each * _TRIES_PER_MUTANT)
        yield from itertools.islice(filter(is_effective, tried), each)


def our_check(stored: StoredModel, runtime: Runtime, rename: bool = False) -> Check:
    validator = Validator(stored, Options(), runtime)

    def passes(candidate: StoredModel) -> bool:
        verdict = validator.judge(renamed(candidate) if rename else candidate, None)
        _remove_region(verdict.to_report())
        return verdict.status != "failed"

    return passes


def our_rewrite(stored: StoredModel, runtime: Runtime, target: str, seed: int = 0) -> Check:
    classes = itertools.islice(itertools.cycle(Numerics), seed, None)

    def passes(mutant: StoredModel) -> bool:
        options = Options(target=target, rules=[wrong_rule(stored, mutant, next(classes))])
        try:
            optimize_on(runtime, stored, options)
        except MismatchError as error:
            assert error.report is not None
            _remove_region(error.report["validation"])
            return False
        except UnverifiedError:
            print("optimize stopped as unverified", file=sys.stderr)
            return False
        return True

    return passes


def _remove_region(validation: Mapping[str, Any]) -> None:
    if region := validation.get("failure", {}).get("region"):
        shutil.rmtree(region)


def _onnxsim_check(original: onnx.ModelProto, inputs: dict[str, Any]) -> Check:
    """It refuses open sizes, so it is told the shapes of the real inputs."""
    from onnxsim.model_checking import compare

    shapes = {name: list(one.shape) for name, one in inputs.items()}
    return _quiet(lambda candidate: compare(_whole(candidate), original, 1, shapes))


def _onnxslim_check(original: onnx.ModelProto) -> Check:
    from onnxslim import utils

    baseline = cache(lambda: utils.check_onnx(original)[:2])

    def passes(candidate: StoredModel) -> bool:
        inputs, expected = baseline()
        actual, _ = utils.onnxruntime_inference(_whole(candidate), inputs)
        return bool(utils.check_result(expected, actual))

    return _quiet(passes)


def _quiet(check: Check) -> Check:
    def passes(candidate: StoredModel) -> bool:
        np.random.seed(0)  # Both peers draw their inputs from it.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Exception):
            return check(candidate)
        return False

    return passes


def _whole(stored: StoredModel) -> onnx.ModelProto:
    return stored.skeleton().whole()


def _padded(mask: Any) -> Any:
    return mask * (np.arange(mask.shape[-1]) < 0.75 * mask.shape[-1])


def _measure(model: corpus.Model, arguments: argparse.Namespace) -> Counter[tuple[str, str]]:
    """Counts by kind of bug and by column."""
    stored, inputs, counts = read(model.path), model.inputs(), Counter[tuple[str, str]]()
    with Runtime() as runtime:
        checks = {
            "verify": our_check(stored, runtime, arguments.rename),
            "optimize": our_rewrite(stored, runtime, arguments.target, arguments.seed),
        }
        if arguments.peers:
            whole = _whole(stored)
            checks |= {"onnxsim": _onnxsim_check(whole, inputs), "onnxslim": _onnxslim_check(whole)}
        for tool in [tool for tool, passes in checks.items() if not passes(stored)]:
            print(f"{model.name}: {tool} fails the model against itself", file=sys.stderr)
            del checks[tool]
        for mutant in effective_mutants(stored, inputs, runtime, arguments.each, arguments.seed):
            caught = [tool for tool, passes in checks.items() if not passes(mutant.model)]
            counts.update((mutant.kind, column) for column in caught)
            counts.update((mutant.kind, f"{tool} ran") for tool in checks)
            print(f"{model.name}: {mutant.kind} at {mutant.node}: {caught}", file=sys.stderr)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    corpus.add_arguments(parser)
    parser.add_argument("--each", type=int, default=1, help="mutants of each kind in each model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", default="onnxruntime", help="for optimize")
    parser.add_argument("--rename", action="store_true", help="shuffle the mutants' inner names")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    arguments = parser.parse_args()
    counts = Counter[tuple[str, str]]()
    for model in corpus.models(arguments.names, arguments.corpus):
        counts += _measure(model, arguments)
    tools = ["verify", "optimize", *(["onnxsim", "onnxslim"] if arguments.peers else [])]
    for (_, column), count in list(counts.items()):
        counts["all", column] += count
    rows = [
        [kind, *(f"{counts[kind, tool]} of {counts[kind, tool + ' ran']}" for tool in tools)]
        for kind in (*KINDS, "all")
    ]
    print(table(["bug", *tools], rows))


if __name__ == "__main__":
    main()
