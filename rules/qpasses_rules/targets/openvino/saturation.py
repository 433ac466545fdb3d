"""Keep OpenVINO's integer kernels from saturating on x86 without VNNI.

It shifts int8 activations to uint8, so their type makes no difference, and any may reach 255.
Only a second operand of int8 gets it onto those kernels.
"""

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import (
    attribute,
    definition,
    operand,
    producer,
    weight_position,
)
from qpasses.graph.quantization import QuantParams
from qpasses.graph.sizes import dims
from qpasses.ops import Trait
from qpasses.rewrite import (
    EXACT,
    ROUNDING,
    Array,
    Builder,
    Const,
    Dequantized,
    any_of,
    known,
    require,
    rule,
)
from qpasses_rules.common.saturation import SAFE_CODE, SAFE_PAIR, may_saturate
from qpasses_rules.targets.openvino.codes import code_sources
from qpasses_rules.targets.openvino.weights import matrix_of
from qpasses_rules.targets.shared.barriers import behind_barriers
from qpasses_rules.targets.shared.conditions import (
    has_zero_point,
)

_SAFE = "no two products can overflow"


@rule(any_of("Conv"), numerics=ROUNDING, when=may_saturate)
def halve_filters(b: Builder, x: Value) -> Value:
    """Give a Conv its input twice, and half of each int8 weight for either copy.

    Twice the products in integers take about half the time of float with VNNI, and as long
    without. `--cpu vnni` leaves the layer as it is.
    """
    require(_saturates(b.root), _SAFE)
    weight = known(Dequantized.of(operand(b.root, 1)), "the filters are not stored codes")
    codes, params = known(Const.of(weight.codes), "the filters are not stored codes"), weight.params
    is_by_filter = params.per_tensor or not (params.block_size or params.axis % len(codes.shape))
    is_plain = is_by_filter and not has_zero_point(weight.node) and attribute(b.root, "group") == 1
    require(is_plain, "the filters are grouped, asymmetric or not scaled by output channel")
    halves = np.concatenate([codes.array // 2, codes.array - codes.array // 2], axis=1)
    return b.like_root(b.Concat(x, x, axis=1), b.dequantize(halves, params), *b.root.inputs[2:])


@rule(any_of("Conv", "ConvTranspose", "Gemm", "MatMul"), numerics=EXACT, when=may_saturate)
def shield_saturating_layer(b: Builder) -> Sequence[Value]:
    """Read activations through `Max(-inf, x)`, so that a layer that could saturate runs in float.

    Its weight stays int8. Without VNNI that is quicker than OpenVINO's integer matmul, and with
    it as quick as twice the products. `--cpu vnni` leaves the layer as it is.
    """
    require(_saturates(b.root), _SAFE)
    return behind_barriers(b)


def hides_large_weights(layer: Node) -> bool:
    """Tell whether an operator on codes may saturate. The cures are for its Q/DQ form."""
    weight = operand(layer, weight_position(layer) or 1)
    is_static = not producer(operand(layer), "DynamicQuantizeLinear")
    return is_static and weight.dtype == DataType.INT8 and _may_overflow(layer, weight, False)


def _saturates(layer: Node) -> bool:
    weight, is_turned = matrix_of(layer)
    return bool(code_sources(operand(layer))) and any(
        _may_overflow(layer, operand(source), is_turned if source is weight.producer() else None)
        for source in code_sources(weight)
        if _becomes_int8(source)
    )


def _becomes_int8(source: Node) -> bool:
    """It takes a weight as it is stored, and an activation as int8 if that is symmetric."""
    codes = operand(source)
    if source.op_type == "Cast" or Const.of(codes):
        return codes.dtype == DataType.INT8
    zero_point = QuantParams.of(source).constant_zero_point
    return bool(np.all(zero_point == (0 if codes.dtype == DataType.INT8 else 128)))


def _may_overflow(layer: Node, codes: Value, is_turned: bool | None) -> bool:
    """`is_turned` tells whether a matrix is [N, K]; None if the codes are moved in other ways."""
    is_convolution = definition(layer).has(Trait.CONVOLUTION)
    filters = dims(operand(layer, weight_position(layer) or 1)) or ()
    if is_convolution and filters[:2] == (attribute(layer, "group"), 1):
        return False  # A depthwise kernel adds no pairs.
    if (constant := Const.of(codes)) is None:
        return True
    weight = constant.array.astype(np.int16)
    if is_turned is None or weight.ndim < 2:
        return bool(np.abs(weight).max(initial=0) > SAFE_CODE)
    if not is_convolution:
        return _has_large_pair(weight if is_turned else weight.swapaxes(-1, -2))
    weight = np.moveaxis(weight, int(layer.op_type != "ConvTranspose"), -1)
    # Its kernels pair the channels of each tap; that for groups may pair those of a whole window.
    is_grouped = attribute(layer, "group") > 1
    return _has_large_pair(weight) or (
        is_grouped and _has_large_pair(weight.reshape(len(weight), -1))
    )


def _has_large_pair(rows: Array) -> bool:
    return bool(np.abs(rows[..., :-1:2] + rows[..., 1::2]).max(initial=0) > SAFE_PAIR)
