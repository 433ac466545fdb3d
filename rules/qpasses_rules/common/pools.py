"""The windows of an AveragePool, for the rules that turn it into a convolution."""

import numpy as np
from onnx_ir import Node

from qpasses.graph.inference.symbols import at_least
from qpasses.graph.operators import attribute, operand
from qpasses.graph.sizes import dims
from qpasses.rewrite import Array


def span(pool: Node) -> Array:
    """Give the length of a window on each axis."""
    dilations = np.array(attribute(pool, "dilations") or 1)
    lengths: Array = (np.array(attribute(pool, "kernel_shape")) - 1) * dilations + 1
    return lengths


def is_padded(pool: Node) -> bool:
    return any(attribute(pool, "pads", ())) or _pads_to_fit(pool)


def window_fits(pool: Node) -> bool:
    """Say whether the image covers the window. onnxruntime pools a smaller one; Conv fails.

    An axis of unknown size may be that small, unless the padding alone makes room for the window.
    """
    pads = np.reshape(attribute(pool, "pads") or [0, 0], (2, -1))
    needed = (span(pool) - pads.sum(0)).tolist()
    image = (dims(operand(pool)) or ())[2:] or [0] * len(needed)
    sizes = zip(image, needed, strict=True)
    return _pads_to_fit(pool) or all(least <= 1 or at_least(size, least) for size, least in sizes)


def has_whole_windows(pool: Node) -> bool:
    counts_all = attribute(pool, "count_include_pad") or not is_padded(pool)
    return bool(counts_all and not attribute(pool, "ceil_mode") and window_fits(pool))


def _pads_to_fit(pool: Node) -> bool:
    return "SAME" in attribute(pool, "auto_pad", "NOTSET")
