"""What a target offers: the forms that it runs, and what each kind of work costs there."""

from collections.abc import Callable
from dataclasses import dataclass

from onnx_ir import Node

from qpasses_rules.quantize.forms import Form


@dataclass(frozen=True)
class Rates:
    """Nanoseconds on one thread. `python -m tools.fit_costs` measures them."""

    float_product: float
    """For each multiplication of a matmul or convolution."""
    int8_product: float
    block_product: float
    """With weights in blocks, which are unpacked as they are used."""
    float_depthwise: float
    int8_depthwise: float
    weight_byte: float
    """To fetch a weight that is not in the cache, which rules a layer with few rows."""
    block: float
    """To start on a block of weights, in such a layer."""
    element: float
    """For each element of a simple pass over a tensor, such as Mul or QuantizeLinear."""
    conversion: float
    """For each element of an image that goes between floats and codes, and changes its layout."""
    node: float


@dataclass(frozen=True)
class Machine:
    rates: Rates
    forms: tuple[Form, ...]
    """For matmuls."""
    has_int8_activations: bool = True
    has_float: bool = True
    """Without it every layer must be quantized, and no channel can have a factor."""
    has_contrib: bool = False
    """It runs onnxruntime's fused integer operators. Other targets get Q/DQ."""
    has_tables: bool = True
    """It can look rows up in codes."""
    is_symmetric: bool = False
    """Activations are int8 with a zero point of 0, rather than uint8."""
    saturates: bool = False
    """Its kernels may add two uint8 x int8 products in 16 bits."""
    widens_halves: bool = False
    """It computes float16 no quicker than float32."""
    transposed_work: Callable[[Node], float | None] = lambda _: 1
    """How many times its own products a ConvTranspose takes in integers; None if it cannot."""
    is_timed: bool = True
    """Without rates of its own, the smallest model is sought and not the quickest."""
