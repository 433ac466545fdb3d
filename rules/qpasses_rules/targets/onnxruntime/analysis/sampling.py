"""Saturation on the activations that a model really computes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import onnx_ir as ir

from qpasses.base.arrays import Array
from qpasses.base.errors import UnverifiedError
from qpasses.base.options import Options
from qpasses.model.stored import read
from qpasses.runtime import copies
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import RunFailure
from qpasses.samples.stream import SampleStream
from qpasses_rules.targets.onnxruntime.analysis.saturation import Product


def activations(
    model: ir.Model, suspects: Sequence[Product], options: Options, runtime: Runtime
) -> dict[ir.Value, list[Array]]:
    """What the products read on each sample, for `Product.error`.

    Activations inside a subgraph are left out, and all of them if the model cannot be run.
    """
    wanted = {product.activation.name or "": product.activation for product in suspects}
    names = [name for name, value in wanted.items() if value.graph is model.graph]
    if not names:
        return {}
    program = copies.with_float_blocks(copies.program_of(read(model)))
    stream, observed = SampleStream(program, options.inputs, runtime), program.giving(names)
    # The first guess nearly always runs, which saves the run that a search would take.
    for samples in (stream.typical,) if stream.given else (stream.generator.brief, stream.typical):
        with suppress(RunFailure, UnverifiedError):
            results = runtime.run(observed, samples())
            return {wanted[name]: [sample[name] for sample in results] for name in names}
    return {}
