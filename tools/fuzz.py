"""Optimize random models for every target, and report each seed that breaks a promise.

    python -m tools.fuzz 0 --count 500
    python -m tools.fuzz 317 --target qdq --shrink --save folder

With `--digests`, two runs under different values of PYTHONHASHSEED must print the same.
"""

import argparse
import hashlib
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

from qpasses.rewrite.library import Library
from qpasses.runtime.client import Runtime
from tools.fuzzing.generator import Example, generate
from tools.fuzzing.properties import Fault, check
from tools.fuzzing.shrinking import shrink


def try_seed(seed: int, arguments: argparse.Namespace, runtime: Runtime) -> Counter[str]:
    example = generate(seed, runtime, from_cases=arguments.cases)
    if arguments.show:
        print(onnx.printer.to_text(example.model))
    outcomes: Counter[str] = Counter()
    for target in arguments.targets:
        try:
            result = check(example, target, runtime)
        except Fault as fault:
            print(f"seed {seed}, {target} {example.options or ''}: {fault}", flush=True)
            if not outcomes[fault.kind]:
                explain(example, fault, target, f"{seed}-{target}", arguments, runtime)
            outcomes[fault.kind] += 1
            continue
        outcomes["refused" if result is None else "passed"] += 1
        if arguments.digests:
            print(seed, target, hashlib.sha256(result or b"").hexdigest())
    return outcomes


def explain(
    example: Example,
    fault: Fault,
    target: str,
    name: str,
    arguments: argparse.Namespace,
    runtime: Runtime,
) -> None:
    def fails_alike(candidate: Example) -> bool:
        try:
            check(candidate, target, runtime)
        except Fault as other:
            return other.kind == fault.kind
        return False

    if arguments.shrink:
        example = shrink(example, fails_alike)
        print(onnx.printer.to_text(example.model), flush=True)
    if arguments.save:
        arguments.save.mkdir(parents=True, exist_ok=True)
        onnx.save(example.model, arguments.save / f"{name}.onnx")
        for number, sample in enumerate(example.samples):
            np.savez(arguments.save / f"{name}-{number}.npz", allow_pickle=False, **sample)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    flag = parser.add_argument
    flag("seed", type=int, nargs="?", default=0, help="the first seed")
    flag("--count", type=int, default=1, help="how many seeds")
    flag("--target", dest="targets", action="append", help="repeatable; by default all")
    flag("--no-cases", dest="cases", action="store_false", help="grow no model from a rule's case")
    flag("--show", action="store_true", help="print each model")
    flag("--shrink", action="store_true", help="cut each failing model down, and print it")
    flag("--save", type=Path, metavar="DIR", help="write failing models and their inputs here")
    flag("--digests", action="store_true", help="print a hash of each result")
    arguments = parser.parse_args()
    arguments.targets = arguments.targets or [one.name for one in Library.installed().targets]
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    with Runtime() as runtime:
        outcomes = sum((try_seed(seed, arguments, runtime) for seed in seeds), Counter[str]())
    print(", ".join(f"{count} {kind}" for kind, count in sorted(outcomes.items())))
    return int(bool(outcomes.keys() - {"passed", "refused"}))


if __name__ == "__main__":
    sys.exit(main())
