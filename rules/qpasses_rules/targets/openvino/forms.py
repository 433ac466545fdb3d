"""Other spellings of the single operators that OpenVINO gets wrong."""

import numpy as np
from onnx_ir import Value

from qpasses.graph.operators import attribute
from qpasses.graph.sizes import dims
from qpasses.rewrite import (
    EXACT,
    ROUNDING,
    Builder,
    any_of,
    lowering,
    require,
)
from qpasses_rules.common.pools import has_whole_windows
from qpasses_rules.targets.shared.defaults import with_zero_points


@lowering(any_of("AveragePool"), numerics=ROUNDING)
def average_by_convolution(b: Builder, x: Value) -> Value:
    """An AveragePool that counts its padding is a depthwise Conv with equal weights.

    OpenVINO pools codes, and pads them with 0 rather than with the zero point.
    """
    require(has_whole_windows(b.root), "some windows count fewer elements")
    channels = (dims(x) or (None, None))[1]
    require(isinstance(channels, int), "the number of channels is not fixed")
    kernel = attribute(b.root, "kernel_shape")
    weight = b.constant(np.full((channels, 1, *kernel), 1 / np.prod(kernel)), x.dtype)
    layout = {name: attribute(b.root, name) for name in ("dilations", "pads", "strides")}
    if (auto_pad := attribute(b.root, "auto_pad")) != "NOTSET":
        layout |= {"auto_pad": auto_pad, "pads": None}
    return b.Conv(x, weight, group=channels, **layout)


@lowering(any_of("MatMulInteger"), numerics=EXACT)
def state_matmul_zero_points(b: Builder) -> Value:
    """Write out the absent zero points of a MatMulInteger. OpenVINO refuses a blank input."""
    return with_zero_points(b)
