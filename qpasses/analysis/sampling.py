"""Saturation on the activations that a model really computes."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from qpasses.analysis.saturation import Product
from qpasses.graph.constants import Array
from qpasses.model.stored import read
from qpasses.options import Options
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import RunFailure
from qpasses.validation.baseline import observe, samples_for


def activations(
    model: ir.Model, suspects: Sequence[Product], options: Options, runtime: Runtime
) -> dict[ir.Value, list[Array]]:
    """What the products read on each sample, for `Product.error`.

    Activations inside a subgraph are left out, and all of them if the model cannot be run.
    """
    wanted = {one.activation.name or "": one.activation for one in suspects}
    names = [name for name, value in wanted.items() if value.graph is model.graph]
    if not names:
        return {}
    snapshot = read(model)
    try:
        observed = observe(snapshot, names, samples_for(snapshot, options, runtime), runtime)
    except RunFailure:
        return {}
    return {wanted[name]: [sample[name] for sample in observed] for name in names}
