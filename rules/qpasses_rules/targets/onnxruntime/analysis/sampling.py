"""Saturation on the activations that a model really computes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

import onnx_ir as ir

from qpasses.errors import UnverifiedError
from qpasses.graph.constants import Array
from qpasses.model.stored import StoredModel, read
from qpasses.options import Options
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import RunFailure, Sample
from qpasses.validation.baseline import Baseline, observe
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
    snapshot = read(model)
    with suppress(UnverifiedError):
        for samples in _candidates(snapshot, options, runtime):
            with suppress(RunFailure):
                observed = observe(snapshot, names, samples, runtime)
                return {wanted[name]: [sample[name] for sample in observed] for name in names}
    return {}


def _candidates(model: StoredModel, options: Options, runtime: Runtime) -> Iterator[list[Sample]]:
    """The first guess nearly always runs, which saves the run that a search would take."""
    baseline = Baseline(model, options, runtime)
    if baseline.given:
        yield baseline.given
    else:
        yield baseline.generator.brief()
        yield baseline.run().samples
