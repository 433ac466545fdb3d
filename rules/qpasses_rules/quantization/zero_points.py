"""Zero points that say nothing."""

from onnx_ir import Value

from qpasses.graph.operators import MICROSOFT, operator
from qpasses.rewrite import EXACT, Builder, Const, any_of, require, rule

# The operators whose zero points are optional and default to 0, and where those inputs stand.
_ZERO_POINT_POSITIONS = {
    "MatMulInteger": (2, 3),
    "ConvInteger": (2, 3),
    f"{MICROSOFT}.MatMulIntegerToFloat": (4, 5),
    f"{MICROSOFT}.DynamicQuantizeMatMul": (3,),
}


def is_zero(zero_point: Value | None) -> bool:
    constant = Const.of(zero_point)
    return constant is not None and constant.is_all(0)


@rule(any_of(*_ZERO_POINT_POSITIONS), numerics=EXACT)
def fold_symmetric_zero_points(b: Builder) -> Value:
    """Drop the zero points of an integer matmul or convolution that equal the default.

    The default is 0 for every type: uint8 with 128 is symmetric too, but dropping it without
    shifting the data would change every value.
    """
    positions = _ZERO_POINT_POSITIONS[operator(b.root)]
    inputs = [
        None if position in positions and is_zero(value) else value
        for position, value in enumerate(b.root.inputs)
    ]
    require(inputs != list(b.root.inputs), "no zero point is a constant 0")
    return b.like_root(*inputs)
