"""Find the faults that a runtime's target does not yet object to, and print each one shrunk.

    python -m tools.fuzz_runtimes openvino 0 --count 200

Random models are lowered by the legality checks alone, with no repair, and run on the runtime.
"""

import argparse
import sys
from collections import Counter

import onnx

from qpasses.base.errors import IllegalNodesError
from qpasses.base.options import Options
from qpasses.commands.optimize import optimize_on
from qpasses.model.stored import read
from qpasses.runtime.backends import backend_names
from qpasses.runtime.client import RunFailure, Runtime
from qpasses.validation.deployment.localize import localize
from qpasses.validation.deployment.probe import Probe
from qpasses.validation.deployment.regions import Cutter
from tools.fuzzing.generator import generate


def try_seed(seed: int, probe: Probe, show: bool) -> str:
    example = generate(seed, probe.onnxruntime, from_cases=False)
    try:
        result = optimize_on(probe.onnxruntime, example.model, probe.options)
    except IllegalNodesError:
        return "refused by the target"
    model, sample = read(result.to_proto()), example.samples[0]
    try:
        fault = probe.placement_fault(model, sample) or probe.gross_fault(model, sample)
    except RunFailure:
        return "without a reference"
    if fault is None:
        return "right"
    finding = localize(Cutter(model, sample, probe.onnxruntime), model, fault, probe)
    print(f"seed {seed}: {finding or fault.reason}", flush=True)
    if finding and show:
        print(onnx.printer.to_text(finding.region.model.proto), flush=True)
    return "faulty"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runtime", choices=backend_names())
    parser.add_argument("seed", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1, help="how many seeds")
    parser.add_argument("--show", action="store_true", help="print each faulty region")
    arguments = parser.parse_args()
    options = Options(target=arguments.runtime, verify=False, freeze_initializers=True)
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    with Runtime() as onnxruntime, Runtime(arguments.runtime) as runtime:
        probe = Probe(runtime, onnxruntime, options)
        outcomes = Counter(try_seed(seed, probe, arguments.show) for seed in seeds)
    print(", ".join(f"{count} {kind}" for kind, count in sorted(outcomes.items())))
    return int("faulty" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
