"""A BatchNormalization with fixed statistics."""

import numpy as np
from onnx_ir import Node

from qpasses.graph.operators import attribute
from qpasses.rewrite import Array, Const, require


def batch_norm_terms(
    norm: Node, channels: int, scale: Const, bias: Const, mean: Const, variance: Const
) -> tuple[Array, Array]:
    """Give a BatchNormalization as a factor and a shift for each channel, in float64."""
    training = attribute(norm, "training_mode") or len(norm.outputs) > 1
    require(not training and scale.shape == (channels,), "it uses the batch's statistics")
    with np.errstate(all="ignore"):
        deviation = np.sqrt(variance.array.astype(np.float64) + attribute(norm, "epsilon"))
        factor = scale.array.astype(np.float64) / deviation
        return factor, bias.array.astype(np.float64) - mean.array.astype(np.float64) * factor
