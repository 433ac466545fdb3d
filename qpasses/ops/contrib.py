"""onnxruntime's own operators, which ONNX has no schemas for.

A test holds the inputs and attributes to onnxruntime's schemas. Where a schema states no default,
the default here is the one that the kernel uses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx_ir import DataType

from qpasses.ops import standard
from qpasses.ops.operator import MICROSOFT, Fact, Role, Shape, Trait, define_operator
from qpasses.ops.operator import InferenceContext as Node

_FLOAT = DataType.FLOAT
_WINDOW = {"auto_pad": "NOTSET", "kernel_shape": None, "pads": None, "strides": None}
_CONV = {**_WINDOW, "dilations": None, "group": 1}
_GEMM = {"alpha": 1.0, "transA": 0, "transB": 0}
_ATTENTION = {"num_heads": int, "unidirectional": 0, "scale": 0.0, "mask_filter_value": -10000.0}
_BERT_ATTENTION = {**_ATTENTION, "do_rotary": 0, "past_present_share_buffer": 0}


def _contrib(op_type: str, inputs: str, **description: Any) -> Callable[[Any], Any]:
    """Describe an operator whose shape inference is the decorated function."""

    def define(infer: Any) -> Any:
        define_operator(f"{MICROSOFT}.{op_type}", inputs, infer=infer, **description)
        return infer

    return define


def _qlinear(op_type: str, inputs: str, **description: Any) -> Callable[[Any], Any]:
    """Describe an operator whose inputs end in triples of codes, then the result's parameters."""
    *names, scale, zero_point = (name.rstrip("?") for name in inputs.split())
    quantized = [" ".join(names[at : at + 3]) for at in range(len(names) % 3, len(names), 3)]
    result, traits = f"{scale} {zero_point}", Trait.WRITES_CODES
    return _contrib(
        op_type, inputs, quantized=quantized, result=result, traits=traits, **description
    )


# Elementwise

define_operator(f"{MICROSOFT}.QuantizeLinear", attributes={"axis": 1}, **standard.QUANTIZE)
define_operator(f"{MICROSOFT}.DequantizeLinear", attributes={"axis": 1}, **standard.DEQUANTIZE)


@_contrib("BiasGelu", "A B", bias="B")
@_contrib("FastGelu", "X bias?", bias="bias")
@_contrib("Gelu", "X")
@_contrib("QuickGelu", "X", attributes={"alpha": 1.702})
@_contrib(
    "RotaryEmbedding",
    "input position_ids cos_cache sin_cache",
    attributes={
        "interleaved": 0, "is_packed_batching": 0, "num_heads": 0, "rotary_embedding_dim": 0,
        "scale": 1.0,
    },
    tables={"position_ids": "cos_cache"},
)  # fmt: skip
@_qlinear(
    "QLinearLeakyRelu", "X X_scale X_zero_point? Y_scale Y_zero_point?", attributes={"alpha": 0.01}
)
@_qlinear("QLinearSigmoid", "X X_scale X_zero_point? Y_scale Y_zero_point?")
@_qlinear(
    "QLinearSoftmax",
    "X X_scale x_zero_point? y_scale y_zero_point",
    attributes={"axis": -1, "opset": int},
)
def _like_input(node: Node) -> Fact:
    return Fact(node.dtype(0), node.dims(0))


@_qlinear("QLinearAdd", "A A_scale A_zero_point? B B_scale B_zero_point? C_scale C_zero_point?")
@_qlinear("QLinearMul", "A A_scale A_zero_point? B B_scale B_zero_point? C_scale C_zero_point?")
def _binary(node: Node) -> Fact:
    return Fact(node.dtype("A"), node.broadcast(node.dims("A"), node.dims("B")))


@_qlinear(
    "QLinearWhere", "condition X x_scale x_zero_point Y y_scale y_zero_point z_scale z_zero_point"
)
def _where(node: Node) -> Fact:
    return Fact(node.dtype("X"), node.broadcast(*map(node.dims, ("condition", "X", "Y"))))


@_contrib(
    "QLinearConcat",
    "Y_scale Y_zero_point inputs*",
    attributes={"axis": int},
    result="Y_scale Y_zero_point",
    traits=Trait.WRITES_CODES,
)
def _concat(node: Node) -> Fact:
    parts, axis = [node.dims(at) for at in range(2, len(node), 3)], node["axis"]
    shape = parts[0] and list(parts[0])
    if shape:
        shape[axis] = None if None in parts else sum(part[axis] for part in parts)
    return Fact(node.dtype("Y_zero_point"), shape)


# Normalization

define_operator(
    "SimplifiedLayerNormalization",  # onnxruntime keeps this one in the standard domain.
    "X scale",
    attributes={"axis": -1, "epsilon": 1e-5, "stash_type": 1},
    infer=_like_input,
)


@_contrib("SkipLayerNormalization", "input skip gamma beta? bias?", attributes={"epsilon": 1e-12})
@_contrib(
    "SkipSimplifiedLayerNormalization", "input skip gamma bias?", attributes={"epsilon": 1e-12}
)
def _skip_normalization(node: Node) -> list[Fact]:
    return [_like_input(node), Fact(_FLOAT), Fact(_FLOAT), _like_input(node)]


# Convolutions and pools


def _windowed(node: Node, channels_last: bool, weight: str = "") -> Fact:
    if (before := node.dims(0)) is None:
        return Fact(node.dtype(0))
    channels, image = (before[-1], before[1:-1]) if channels_last else (before[1], before[2:])
    kernel = node["kernel_shape"]
    if weight:
        channels, _, *kernel = node.dims(weight, len(before))
    after: Shape
    if kernel is None:
        after = [1] * len(image)
    elif None in kernel or node["auto_pad"] != "NOTSET" or node["ceil_mode"]:
        after = [None] * len(image)
    else:
        after = node.windows(image, kernel)
    shape = [before[0], *after, channels] if channels_last else [before[0], channels, *after]
    return Fact(node.dtype(0), shape)


@_contrib(
    "FusedConv",
    "X W B? Z?",
    attributes={**_CONV, "activation": None, "activation_params": None},
    weight="W",
    bias="B",
    traits=Trait.CONVOLUTION,
)
def _fused_conv(node: Node) -> Fact:
    return _windowed(node, channels_last=False, weight="W")


@_contrib("QLinearConv", attributes={**_CONV, "channels_last": 0}, **standard.QLINEAR_CONV)
def _qlinear_conv(node: Node) -> Fact:
    return _windowed(node, node["channels_last"], weight="w")


@_contrib(
    "NhwcMaxPool",
    "x",
    attributes={**_WINDOW, "kernel_shape": list, "ceil_mode": 0, "dilations": None},
)
def _nhwc_pool(node: Node) -> Fact:
    return _windowed(node, channels_last=True)


@_qlinear(
    "QLinearAveragePool",
    "X x_scale x_zero_point? y_scale y_zero_point?",
    attributes={
        **_WINDOW, "kernel_shape": list, "ceil_mode": 0, "channels_last": 0, "count_include_pad": 0
    },
)  # fmt: skip
@_qlinear(
    "QLinearGlobalAveragePool",
    "X x_scale x_zero_point y_scale y_zero_point",
    attributes={"channels_last": 0},
)
def _qlinear_pool(node: Node) -> Fact:
    return _windowed(node, node["channels_last"])


# Matrix products


@_contrib(
    "DynamicQuantizeMatMul",
    "A B b_scale b_zero_point? bias?",
    quantized=["B b_scale b_zero_point"],
    weight="B",
    bias="bias",
    traits=Trait.MATMUL | Trait.INTEGER | Trait.QUANTIZES_INPUT,
)
@_contrib(
    "MatMulIntegerToFloat",
    "A B a_scale b_scale a_zero_point? b_zero_point? bias?",
    quantized=["A a_scale a_zero_point", "B b_scale b_zero_point"],
    weight="B",
    bias="bias",
    traits=Trait.MATMUL | Trait.INTEGER,
)
def _integer_matmul(node: Node) -> Fact:
    return Fact(node.dtype("b_scale"), node.matmul(node.dims("A"), node.dims("B")))


def fused_matmul_axes(rank: int, transposed: bool, batch_transposed: bool) -> list[int]:
    """Give the order in which a FusedMatMul reads the axes of an operand."""
    axes = list(range(rank))
    if rank > 2 and batch_transposed:
        axes = [*axes[1:-1], 0, axes[-1]]
    if rank > 1 and transposed:
        axes[-2:] = axes[-1], axes[-2]
    return axes


@_contrib(
    "FusedMatMul",
    "A B",
    attributes={**_GEMM, "transBatchA": 0, "transBatchB": 0},
    weight="B",
    traits=Trait.MATMUL,
)
@_contrib("TransposeMatMul", "A B", attributes=_GEMM, weight="B", traits=Trait.MATMUL)
def _fused_matmul(node: Node) -> Fact:
    def as_read(side: str) -> Shape | None:
        if (shape := node.dims(side)) is None:
            return None
        axes = fused_matmul_axes(len(shape), node[f"trans{side}"], node[f"transBatch{side}"])
        return [shape[axis] for axis in axes]

    return Fact(node.dtype("A"), node.matmul(as_read("A"), as_read("B")))


@_contrib(
    "FusedGemm",
    "A B C?",
    attributes={
        **_GEMM, "beta": 1.0, "activation": None, "activation_alpha": None,
        "activation_beta": None, "activation_gamma": None,
    },
    weight="B",
    bias="C",
    traits=Trait.MATMUL,
)  # fmt: skip
def _gemm(node: Node) -> Fact:
    rows = node.dims("A", 2)[1 if node["transA"] else 0]
    return Fact(node.dtype("A"), [rows, node.dims("B", 2)[0 if node["transB"] else 1]])


@_contrib(
    "QGemm",
    "A a_scale a_zero_point B b_scale b_zero_point C? y_scale? y_zero_point?",
    attributes=_GEMM,
    quantized=["A a_scale a_zero_point", "B b_scale b_zero_point"],
    result="y_scale y_zero_point",
    weight="B",
    bias="C",
    traits=Trait.MATMUL | Trait.INTEGER | Trait.WRITES_CODES,
)
def _qgemm(node: Node) -> Fact:
    return Fact(node.dtype("A") if node.has("y_scale") else _FLOAT, _gemm(node).dims)


@_contrib(
    "MatMulBnb4",
    "A B absmax",
    attributes={
        "K": int, "N": int, "block_size": int, "quant_type": int, "training_mode": 0, "transB": 1
    },
    quantized=["B absmax _"],
    weight="B",
    traits=Trait.MATMUL,
)  # fmt: skip
@_contrib(
    "MatMulNBits",
    "A B scales zero_points? g_idx? bias?",
    attributes={
        "K": int, "N": int, "block_size": int, "bits": 4, "accuracy_level": 0, "weight_prepacked": 0
    },
    quantized=["B scales zero_points"],
    weight="B",
    bias="bias",
    traits=Trait.MATMUL,
)  # fmt: skip
def _packed_matmul(node: Node) -> Fact:
    rows = node.dims("A")
    return Fact(node.dtype("A"), None if rows is None else (*rows[:-1], node["N"]))


@_contrib(
    "DynamicQuantizeLSTM",
    "X W R B? sequence_lens? initial_h? initial_c? P? W_scale W_zero_point R_scale R_zero_point",
    attributes={
        "activation_alpha": None, "activation_beta": None, "activations": None, "clip": None,
        "direction": "forward", "hidden_size": None, "input_forget": 0,
    },
    quantized=["W W_scale W_zero_point", "R R_scale R_zero_point"],
    bias="B",
    roles={"sequence_lens": Role.LENGTH},
    traits=Trait.INTEGER | Trait.QUANTIZES_INPUT,
)  # fmt: skip
def _lstm(node: Node) -> list[Fact]:
    steps, batch, _ = node.dims("X", 3)
    state = [2 if node["direction"] == "bidirectional" else 1, batch, node["hidden_size"]]
    return [Fact(_FLOAT, [steps, *state]), Fact(_FLOAT, state), Fact(_FLOAT, state)]


# Embeddings


@_contrib(
    "GatherBlockQuantized",
    "data indices scales zero_points?",
    attributes={"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
    quantized=["data scales zero_points"],
    tables={"indices": "data"},
)
def _gather_blocks(node: Node) -> Fact:
    table, indices = node.dims("data"), node.dims("indices")
    if not table or indices is None:
        return Fact(node.dtype("scales"))
    if node.dtype("data") == DataType.UINT8:
        table = (*table[:-1], table[-1] * (8 // node["bits"]))
    axis = node["gather_axis"] % len(table)
    return Fact(node.dtype("scales"), (*table[:axis], *indices, *table[axis + 1 :]))


@_contrib(
    "EmbedLayerNormalization",
    "ids segment_ids? word position segment? gamma beta mask? position_ids?",
    attributes={"epsilon": 1e-12, "mask_index_type": 1},
    roles={"mask": Role.MASK},
    tables={"ids": "word", "segment_ids": "segment", "position_ids": "position"},
)
@_contrib(
    "QEmbedLayerNormalization",
    "ids segment_ids? word position segment? gamma beta mask? "
    "word_scale position_scale segment_scale? gamma_scale beta_scale "
    "word_zero_point position_zero_point segment_zero_point? gamma_zero_point beta_zero_point",
    attributes={"epsilon": 1e-12},
    quantized=[
        f"{table} {table}_scale {table}_zero_point" for table in ("word", "position", "segment")
    ],
    roles={"mask": Role.MASK},
    tables={"ids": "word", "segment_ids": "segment"},
)
def _embedding(node: Node) -> list[Fact]:
    (batch, length), dtype = node.dims("ids", 2), node.dtype("word")
    real = _FLOAT if dtype and dtype.is_integer() else dtype
    embedded = Fact(real, [batch, length, node.dims("word", 2)[1]])
    return [embedded, Fact(DataType.INT32, [batch]), embedded]


# Attention


@_contrib(
    "Attention",
    "input weight bias? mask_index? past? attention_bias? past_sequence_length?",
    attributes={**_BERT_ATTENTION, "qkv_hidden_sizes": None, "rotary_embedding_dim": 0},
    weight="weight",
    bias="bias",
    roles={"mask_index": Role.MASK},
    traits=Trait.MATMUL,
)
@_contrib(
    "QAttention",
    "input weight bias input_scale weight_scale mask_index? input_zero_point? weight_zero_point? "
    "past?",
    attributes=_BERT_ATTENTION,
    quantized=["input input_scale input_zero_point", "weight weight_scale weight_zero_point"],
    weight="weight",
    bias="bias",
    roles={"mask_index": Role.MASK},
    traits=Trait.MATMUL | Trait.INTEGER,
)
def _attention(node: Node) -> list[Fact]:
    batch, length, _ = node.dims("input", 3)
    dtype = node.dtype("bias" if node.has("bias") else "input")
    width = (node["qkv_hidden_sizes"] or [node.quotient(node.dims("weight", 2)[1], 3)])[-1]
    present = [2, batch, node["num_heads"], None, None]
    return [Fact(dtype, [batch, length, width]), Fact(dtype, present)]


@_contrib(
    "GroupQueryAttention",
    "query key? value? past_key? past_value? seqlens_k total_sequence_length cos_cache? sin_cache? "
    "position_ids? attention_bias? head_sink? k_scale? v_scale? q_norm_weight? k_norm_weight? "
    "query_seqlens?",
    attributes={
        "num_heads": int, "kv_num_heads": int, "scale": 0.0, "softcap": 0.0, "causal": 1,
        "local_window_size": -1, "sliding_window_cache": 0, "do_rotary": 0, "rotary_interleaved": 0,
        "smooth_softmax": -1, "qk_output": 0, "k_quant_type": "NONE", "v_quant_type": "NONE",
        "kv_cache_bit_width": 0, "qk_norm_epsilon": 1e-6, "q_norm_epsilon": None,
        "k_norm_epsilon": None,
    },
    roles={"seqlens_k": Role.LAST_POSITION, "total_sequence_length": Role.LENGTH},
    tables={"position_ids": "cos_cache"},
)  # fmt: skip
def _group_query_attention(node: Node) -> list[Fact]:
    heads, shared = node["num_heads"], node["kv_num_heads"]
    batch, length, width = node.dims("query", 3)
    size = node.quotient(width, heads if node.has("key") else heads + 2 * shared)
    cached = node.dtype("past_key" if node.has("past_key") else "query")
    present = Fact(cached, [batch, shared, None, size])
    return [Fact(node.dtype("query"), [batch, length, size and size * heads]), present, present]


@_contrib(
    "MultiHeadAttention",
    "query key? value? bias? key_padding_mask? attention_bias? past_key? past_value? "
    "past_sequence_length? cache_indirection?",
    attributes=_ATTENTION,
    bias="bias",
    roles={"key_padding_mask": Role.MASK},
)
def _multi_head_attention(node: Node) -> list[Fact]:
    batch, length, *_ = node.dims("query", 3)
    values, heads = node.dims("value"), node["num_heads"]
    width = values and values[-1] * (heads if len(values) == 4 else 1)
    dtype = node.dtype("query")
    presents = [Fact(dtype, [batch, heads, None, None])] * 3
    if node.has("past_key") and not node.has("past_sequence_length") and len(values or ()) == 3:
        for at, name in enumerate(("past_key", "past_value")):
            *_, cached, size = node.dims(name, 4)
            total = None if None in (cached, values[1]) else cached + values[1]
            presents[at] = Fact(dtype, [batch, heads, total, size])
    return [Fact(dtype, [batch, length, width]), *presents]
