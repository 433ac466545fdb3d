"""Call an integer kernel outright where onnxruntime would not find one.

Training-time quantization puts quantizers before layers and none after, and leaves biases in
float. Such a layer is no complete Q/DQ node unit, so it runs in float on what were just integers.
"""

from onnx_ir import Value

from qpasses.graph.operators import attribute, input_at
from qpasses.graph.sizes import static_dims
from qpasses.rewrite import ROUNDING, Builder, Const, Dequantized, known, require, rule
from qpasses_rules.common.biases import plus
from qpasses_rules.qdq.parameters import optional, scalar, times
from qpasses_rules.qdq.signedness import UINT8
from qpasses_rules.targets.onnxruntime.analysis.node_units import fuses
from qpasses_rules.targets.onnxruntime.channels import ScaleProduct
from qpasses_rules.targets.onnxruntime.kernels.projections import MATMUL_TO_FLOAT
from qpasses_rules.targets.onnxruntime.kernels.windows import conv_as_matmul
from qpasses_rules.targets.onnxruntime.node_units.operands import any_layer, suits_a_kernel


def _require_unfused(b: Builder, x: Dequantized) -> None:
    require(suits_a_kernel(b.root), "no integer kernel takes these operands")
    require(x.codes.dtype == UINT8, "the input is not uint8")
    require(not fuses(b.root), "onnxruntime fuses the layer itself")


@rule(any_layer("Gemm", "MatMul"), numerics=ROUNDING)
def stranded_matmul_to_integer(b: Builder, x: Dequantized, w: Dequantized) -> Value:
    """Turn a MatMul or Gemm of dequantized operands into MatMulIntegerToFloat."""
    _require_unfused(b, x)
    shape = static_dims(w.codes)
    require(shape and all(shape), "the sums may be empty")
    is_plain = all(attribute(b.root, factor, 1) == 1 for factor in ("alpha", "beta"))
    require(is_plain and not attribute(b.root, "transA"), "the Gemm scales or transposes its input")
    weight = b.Transpose(w.codes, perm=[1, 0]) if attribute(b.root, "transB") else w.codes
    parameters = x.params.scale, w.params.scale, x.params.zero_point, w.params.zero_point
    return plus(b, b.op(MATMUL_TO_FLOAT, x.codes, weight, *parameters), input_at(b.root, 2))


@rule(any_layer("Conv"), numerics=ROUNDING)
def stranded_conv_to_integer(b: Builder, x: Dequantized, w: Dequantized) -> Value:
    """Run a Conv of dequantized operands that onnxruntime leaves unfused as an integer matmul."""
    _require_unfused(b, x)
    weight = known(Const.of(w.codes), "the weight or a scale is not constant")
    product = ScaleProduct.of(times(b, scalar(b, x.params.scale), w.params.scale))
    scale = known(product, "the weight or a scale is not constant")
    zx, zw = optional(b, scalar, x.params.zero_point), Const.of(w.params.zero_point)
    require(zw or w.params.zero_point is None, "the weight or a scale is not constant")
    y = conv_as_matmul(b, b.root, x.codes, weight, zx, zw, scale)
    if (bias := input_at(b.root, 2)) is None:
        return y
    return b.Add(y, b.Reshape(bias, [-1] + [1] * (len(weight.shape) - 2)))
