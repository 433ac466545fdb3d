"""What ONNX's schemas do not say about the standard operators."""

from typing import Any

from qpasses.ops.operator import Role, Trait, define_operator

_COUNT, _POSITIVE = Role.COUNT, Role.POSITIVE


def _each(op_types: str, inputs: str = "", **description: Any) -> None:
    for op_type in op_types.split():
        define_operator(op_type, inputs, **description)


QUANTIZE: dict[str, Any] = {
    "inputs": "x y_scale y_zero_point?",
    "result": "y_scale y_zero_point",
    "roles": {"x": Role.QUANTIZED},
    "traits": Trait.WRITES_CODES,
}
DEQUANTIZE: dict[str, Any] = {
    "inputs": "x x_scale x_zero_point?",
    "quantized": ["x x_scale x_zero_point"],
}
QLINEAR_CONV: dict[str, Any] = {
    "inputs": "x x_scale x_zero_point w w_scale w_zero_point y_scale y_zero_point B?",
    "quantized": ["x x_scale x_zero_point", "w w_scale w_zero_point"],
    "result": "y_scale y_zero_point",
    "weight": "w",
    "bias": "B",
    "traits": Trait.CONVOLUTION | Trait.INTEGER | Trait.WRITES_CODES,
}

# Quantizers and layers
define_operator("QuantizeLinear", **QUANTIZE)
define_operator("DequantizeLinear", **DEQUANTIZE)
define_operator("DynamicQuantizeLinear", "x", traits=Trait.WRITES_CODES)
define_operator("QLinearConv", **QLINEAR_CONV)
define_operator(
    "QLinearMatMul",
    "a a_scale a_zero_point b b_scale b_zero_point y_scale y_zero_point",
    quantized=["a a_scale a_zero_point", "b b_scale b_zero_point"],
    result="y_scale y_zero_point",
    weight="b",
    traits=Trait.MATMUL | Trait.INTEGER | Trait.WRITES_CODES,
)
define_operator(
    "ConvInteger",
    "x w x_zero_point? w_zero_point?",
    quantized=["x _ x_zero_point", "w _ w_zero_point"],
    weight="w",
    traits=Trait.CONVOLUTION | Trait.INTEGER,
)
define_operator(
    "MatMulInteger",
    "A B a_zero_point? b_zero_point?",
    quantized=["A _ a_zero_point", "B _ b_zero_point"],
    weight="B",
    traits=Trait.MATMUL | Trait.INTEGER,
)
_each("Conv ConvTranspose", "X W B?", weight="W", bias="B", traits=Trait.CONVOLUTION)
_each("MatMul", "A B", weight="B", traits=Trait.MATMUL)
_each("Gemm", "A B C?", weight="B", bias="C", traits=Trait.MATMUL)
_each("GRU LSTM RNN", roles={4: Role.LENGTH})

# Data movement
_each("Concat Flatten Identity Split Squeeze Transpose Unsqueeze", traits=Trait.MOVES_DATA)
_each("DepthToSpace GatherND SpaceToDepth", traits=Trait.MOVES_DATA)
_each("Expand Pad Reshape Tile", roles={1: _COUNT}, traits=Trait.MOVES_DATA)
_each("Slice", roles={2: _COUNT, 4: _COUNT}, traits=Trait.MOVES_DATA)
_each("Gather GatherElements", tables={1: 0}, traits=Trait.MOVES_DATA)
_each("ReverseSequence", roles={1: Role.LENGTH}, traits=Trait.MOVES_DATA)

# Operands that cannot take just any number
_each("Mul", roles={0: Role.FACTOR, 1: Role.FACTOR})
_each("Div Mod", roles={1: _POSITIVE})
_each("Log Reciprocal Sqrt", roles={0: _POSITIVE})
_each("BatchNormalization", roles={4: _POSITIVE})
_each("ConstantOfShape Loop", roles={0: _COUNT})
_each("Pow", roles={1: _COUNT})
_each("Range", roles={1: _COUNT, 2: _COUNT})
_each("Resize", roles={2: _POSITIVE, 3: _COUNT})
_each("OneHot", roles={0: Role.INDEX})

# Sin and Cos count because models give them large phases, whose last bit is a wide angle.
_each("ArgMax ArgMin Ceil Cos Floor Hardmax Round Sign Sin", traits=Trait.DISCONTINUOUS)
_each("Equal Greater GreaterOrEqual Less LessOrEqual NonMaxSuppression", traits=Trait.DISCONTINUOUS)
_each("TopK", roles={1: _COUNT}, traits=Trait.DISCONTINUOUS)

_each("Bernoulli Dropout Multinomial RandomNormal RandomNormalLike", traits=Trait.RANDOM)
_each("RandomUniform RandomUniformLike", traits=Trait.RANDOM)
