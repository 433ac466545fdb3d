"""Dynamic int8: one scale for the tensor as it arrives."""

from onnx_ir import Value

from qpasses.ops import MICROSOFT
from qpasses.rewrite import Array, Builder
from qpasses_rules.quantize.grids import Grid
from qpasses_rules.quantize.schemes.scheme import Scheme, product_on
from qpasses_rules.quantize.weights import Codes

DYNAMIC_MATMUL = f"{MICROSOFT}.DynamicQuantizeMatMul"


class DynamicInt8(Scheme):
    kind = "dynamic int8"
    is_last_resort = True

    def reference(self, x: Array, codes: Codes) -> Array:
        return product_on(Grid.spanning(x.min(initial=0), x.max(initial=0)), x, codes)

    def emit(self, b: Builder, x: Value, codes: Codes, bias: Array | None) -> Value:
        return b.op(DYNAMIC_MATMUL, x, codes.codes, codes.scales[0], None, bias)
