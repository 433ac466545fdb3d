"""Constants by channel that OpenVINO fuses into an integer convolution, and then misapplies.

That takes AVX-512, a free size, and a run in which the convolution's result has one position.
"""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Node, Value

from qpasses.graph.operators import attribute, input_at, operand, operator, producer
from qpasses.graph.quantization import QUANTIZE
from qpasses.graph.sizes import dims
from qpasses.graph.structure import use_count
from qpasses.rewrite import EXACT, Array, Builder, Const, any_of, lowering, require
from qpasses_rules.targets.openvino.codes import code_sources
from qpasses_rules.targets.shared.barriers import behind_barriers
from qpasses_rules.targets.shared.conditions import ARITHMETIC, QUANTIZERS, has_free_size, stored

POST_OPS = frozenset({
    *ARITHMETIC, *QUANTIZERS, "Clip", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu",
    "Mish", "Pow", "Relu", "Sigmoid", "Softplus", "Tanh",
})  # fmt: skip
BY_CHANNEL = (*ARITHMETIC, *QUANTIZE, "PRelu")
_LEAST_SIDE = 9
"""No image is taken to be smaller than this on both sides. To allow for one would cost a pass
over each of the largest tensors."""
_LONGEST_FUSION = 16


def is_misapplied(node: Node) -> bool:
    return misapplies(node.op_type, node.inputs)


def misapplies(op_type: str, inputs: Sequence[Value | None]) -> bool:
    """Tell whether an operator has a constant by channel, and would be fused into such a Conv."""
    if not any(constant.size > 1 for constant in filter(None, map(stored, inputs))):
        return False
    values = [x for x in inputs if x and not stored(x) and use_count(x) < 2]
    if op_type in ARITHMETIC:  # Right after a Conv it joins the scales or the bias.
        values = [x for x in values if not _is_biased_conv(x)]
    return any(
        all(code_sources(operand(conv, k)) for k in range(2)) and _may_have_one_position(conv)
        for x in values
        for conv in fused_into(x, "Conv")
    )


def fused_into(value: Value, *operators: str) -> list[Node]:
    """List the layers of these operators whose post-ops may compute the value."""
    values, layers = [value], []
    for source in filter(None, map(Value.producer, values)):
        if operator(source) in operators:
            layers.append(source)
        elif operator(source) in POST_OPS and len(values) < _LONGEST_FUSION:
            values += _activations(source)
    return list(dict.fromkeys(layers))


@lowering(any_of(*BY_CHANNEL), numerics=EXACT)
def shield_post_op(b: Builder) -> Sequence[Value]:
    """Read what follows an integer Conv through `Max(-inf, x)`, so that it is not fused into it."""
    require(is_misapplied(b.root), "it is not fused into an integer Conv of one position")
    return behind_barriers(b)


def _is_biased_conv(value: Value) -> bool:
    while (add := producer(value, "Add")) and len(terms := _activations(add)) == 1:
        (value,) = terms
    return bool(producer(value, "Conv"))


def _activations(node: Node) -> list[Value]:
    return [x for x in node.inputs if x and not stored(x)]


def _may_have_one_position(conv: Node) -> bool:
    batch, _, *sides = dims(conv.outputs[0]) or (None, None)
    if any(isinstance(size, int) and size > 1 for size in (batch, *sides)):
        return False
    if sum(not isinstance(size, int) for size in sides) < 2:
        return has_free_size(conv.outputs[0])
    return bool(np.min(_strides(conv.outputs[0], len(sides))) >= _LEAST_SIDE)


def _strides(image: Value, axes: int) -> Array:
    """Give about how many times smaller than the model's input each side of the image is."""
    strides = np.ones(axes)
    while (node := image.producer()) and (sources := _activations(node)):
        if len(own := attribute(node, "strides", ())) == axes:
            strides *= np.power(own, -1.0 if node.op_type == "ConvTranspose" else 1.0)
        if node.op_type == "Resize" and (scales := Const.of(input_at(node, 2))):
            strides /= scales.array[2:] if scales.size == axes + 2 else 1
        image = sources[0]
    return strides
