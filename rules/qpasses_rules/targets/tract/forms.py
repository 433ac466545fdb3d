"""Other spellings of the single operators that tract gets wrong."""

from onnx_ir import Value

from qpasses.graph.operators import attribute, input_at, operand
from qpasses.graph.quantization import QUANTIZE, code_type
from qpasses.rewrite import EXACT, Builder, any_of, known, lowering
from qpasses_rules.qdq.zero_points import default_zero_point


@lowering(any_of(*QUANTIZE), numerics=EXACT)
def state_code_type(b: Builder, x: Value) -> Value:
    """Give a QuantizeLinear its type by a zero point instead of `output_dtype`.

    tract ignores the attribute and writes uint8.
    """
    stated = code_type(b.root) if attribute(b.root, "output_dtype") else None
    dtype = known(stated, "there is no output_dtype")
    zero_point = input_at(b.root, 2) or default_zero_point(b.root, dtype)
    return b.like_root(x, operand(b.root, 1), zero_point, output_dtype=None)
