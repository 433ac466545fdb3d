"""Text encoders of two layers, in the spellings of several exporters."""

import re

import numpy as np
import onnx

import qpasses
from qpasses.testing import parse_model
from tests.support.running import outputs_of

WIDTH, ROWS, LENGTH = 8, 6, 8
"""The length is also the width, so that sizes alone do not tell the axes apart."""

_ANGLES = np.outer(np.arange(80), [1, 0.1])
_CONSTANTS = {
    "axis1": [1], "axis2": [2], "axes12": [1, 2], "axes13": [1, 3], "last": [-1], "first": 0,
    "second": 1, "cosines": np.cos(_ANGLES), "sines": np.sin(_ANGLES),
    "split": [0, 0, 2, 4], "merged": [0, 0, 8], "flat": [-1, 8], "heads": [2, 4], "width": [8],
    "zero": 0.0, "one": 1.0, "low": -1e4, "lowest": np.finfo(np.float32).min, "never": -np.inf,
    "step": 0.04, "middle": np.uint8(128), "fine": 1 / 255, "bottom": np.uint8(0), "coarse": 0.2,
}  # fmt: skip

MASKS = {
    "additive": """real = Cast<to = 1>(mask) hidden = Sub(one, real) flat_bias = Mul(hidden, low)
        bias = Unsqueeze(flat_bias, axes12)""",
    "infinite": """real = Cast<to = 9>(mask) keys = Unsqueeze(real, axes12)
        bias = Where(keys, zero, never)""",
    "queries too": """real = Cast<to = 9>(mask) keys = Unsqueeze(real, axes12)
        queries = Unsqueeze(real, axes13) both = And(queries, keys)
        bias = Where(both, zero, lowest)""",
}

_PROJECTED = "q0_ = MatMul(x_, wq_) k0_ = MatMul(x_, wk_) v0_ = MatMul(x_, wv_) "
_SPLIT = "q1_ = Reshape(q0_, split) k1_ = Reshape(k0_, split) v1_ = Reshape(v0_, split) "
_PRODUCTS = """q_ = Transpose<perm = [0, 2, 1, 3]>(q1_) k_ = Transpose<perm = [0, 2, 3, 1]>(k1_)
    v_ = Transpose<perm = [0, 2, 1, 3]>(v1_) products_ = MatMul(q_, k_) """
_MASKED = "scores_ = Add(products_, bias) "
_WEIGHTS = "weights_ = Softmax<axis = -1>(scores_) "
_CONTEXT = """c0_ = MatMul(weights_, v_) c1_ = Transpose<perm = [0, 2, 1, 3]>(c0_)
    context_ = Reshape(c1_, merged) """
_HEADS = _PROJECTED + _SPLIT + _PRODUCTS

ATTENTIONS = {
    "eager": _HEADS + _MASKED + _WEIGHTS + _CONTEXT,
    "sdpa": _HEADS + _MASKED + """soft_ = Softmax<axis = -1>(scores_) nan_ = IsNaN(soft_)
        weights_ = Where(nan_, zero, soft_) """ + _CONTEXT,
    "tensorflow": """shape_ = Shape(x_) lead_ = Shape<end = 2>(x_) rows_ = Reshape(x_, flat)
        to_heads_ = Concat<axis = 0>(lead_, heads) q0_ = Gemm(rows_, wq_) k0_ = Gemm(rows_, wk_)
        v0_ = Gemm(rows_, wv_) """ + _SPLIT.replace("split", "to_heads_") + _PRODUCTS + _MASKED
        + _WEIGHTS + _CONTEXT.replace("merged", "shape_"),
    "jax": _PROJECTED + _SPLIT + """products_ = Einsum<equation = "bqhd,bkhd->bhqk">(q1_, k1_)
        scores_ = Where(both, products_, lowest) peak_ = ReduceMax(scores_, last)
        shifted_ = Sub(scores_, peak_) powers_ = Exp(shifted_) total_ = ReduceSum(powers_, last)
        weights_ = Div(powers_, total_) c1_ = Einsum<equation = "bhqk,bkhd->bqhd">(weights_, v1_)
        context_ = Reshape(c1_, merged) """,
    "tokens first": "t_ = Transpose<perm = [1, 0, 2]>(x_) " + _PROJECTED.replace("x_", "t_")
        + _SPLIT + _PRODUCTS.replace("0, 2, 1, 3", "1, 2, 0, 3")
        .replace("0, 2, 3, 1", "1, 2, 3, 0")
        + _MASKED + _WEIGHTS + _CONTEXT,
    "rotary": _HEADS.replace("MatMul(q_,", "MatMul(turned_,").replace("products_ =", """
        places_ = CumSum(mask, second)
        turned_ = com.microsoft.RotaryEmbedding(q_, places_, cosines, sines) products_ =""")
        + _MASKED + _WEIGHTS + _CONTEXT,
    "fused": """counted_ = Cast<to = 6>(mask)
        context_ = com.microsoft.Attention<num_heads = 2>(x_, wqkv_, bqkv_, counted_) """,
    "multi-head": _PROJECTED + """counted_ = Cast<to = 6>(mask) context_ =
        com.microsoft.MultiHeadAttention<num_heads = 2>(q0_, k0_, v0_, "", counted_) """,
    "quantized": _HEADS + _MASKED + """soft_ = Softmax<axis = -1>(scores_)
        codes_ = QuantizeLinear(soft_, fine, bottom)
        weights_ = DequantizeLinear(codes_, fine, bottom) """ + _CONTEXT,
    "clipped": _HEADS + """sums_ = Add(products_, bias)
        codes_ = QuantizeLinear(sums_, coarse, middle)
        scores_ = DequantizeLinear(codes_, coarse, middle) """ + _WEIGHTS + _CONTEXT,
}  # fmt: skip

DENSE = {
    "float": "dense_ = MatMul(context_, wo_) ",
    "static": """rounded_ = QuantizeLinear(context_, step, middle)
        real_ = DequantizeLinear(rounded_, step, middle) w_ = DequantizeLinear(codes8_, fine)
        dense_ = MatMul(real_, w_) """,
    "dynamic": """rounded_, scale_, offset_ = DynamicQuantizeLinear(context_)
        sum_ = MatMulInteger(rounded_, codes8_, offset_) real_ = Cast<to = 1>(sum_)
        factor_ = Mul(scale_, fine) dense_ = Mul(real_, factor_) """,
}

HEADS = {
    "first token": "y = Gather<axis = 1>(x2, first)",
    "mean": """column = Unsqueeze(mask, axis2) share = Cast<to = 1>(column) kept = Mul(x2, share)
        y = ReduceSum<keepdims = 0>(kept, axis1)""",
    "maximum": """column = Unsqueeze(mask, axis2) counts = Cast<to = 9>(column)
        kept = Where(counts, x2, low) y = ReduceMax<keepdims = 0>(kept, axis1)""",
    "every token": "y = Tanh(x2)",
}


def encoder(attention="eager", mask="additive", head="first token", dense="float", **interface):
    sizes = f"{ROWS},{LENGTH}" if interface.get("fixed") else "batch,length"
    layer = ATTENTIONS[attention] + DENSE[dense] + "sum0_ = Add(dense_, x_) "
    layers = [
        re.sub(r"_(?!\w)", str(n), f"{layer} x{n + 1} = LayerNormalization(sum0_, gain_)")
        for n in range(2)
    ]
    result = f"{sizes},8" if head == "every token" else f"{sizes.partition(',')[0]},8"
    body = "\n".join(["x0 = Gather(table, input_ids)", MASKS[mask], *layers, HEADS[head]])
    inputs = f"int64[{sizes}] input_ids, {interface.get('mask_type', 'int64')}[{sizes}] mask"
    model = parse_model(f"g ({inputs}) => (float[{result}] y) {{ {body} }}", opset=18)
    for node in model.graph.node:
        node.name = f"{node.op_type} {node.output[0]}"
    rng, read = np.random.default_rng(0), {name for node in model.graph.node for name in node.input}
    arrays = {**_CONSTANTS, "table": rng.normal(size=(50, WIDTH))}
    for n in range(2):
        arrays |= {f"w{part}{n}": rng.normal(size=(WIDTH, WIDTH)) / 3 for part in "qkvo"}
        arrays[f"wqkv{n}"], arrays[f"bqkv{n}"] = rng.normal(size=(8, 24)) / 3, rng.normal(size=24)
        arrays[f"codes8{n}"] = rng.integers(-60, 60, (WIDTH, WIDTH), np.int8)
        arrays[f"gain{n}"] = rng.uniform(0.5, 1.5, WIDTH)
    for name in sorted(read & arrays.keys()):
        array = np.asarray(arrays[name])
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def awkward_batch(model):
    """Padding on the right and on the left, holes, nothing but padding, one token, and none."""
    mask = np.ones((ROWS, LENGTH))
    mask[0, 5:] = mask[1, :3] = mask[2, ::3] = mask[3] = mask[4, 1:] = 0
    dtype = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[1].type.tensor_type.elem_type)
    ids = np.random.default_rng(1).integers(0, 50, mask.shape)
    return {"input_ids": ids, "mask": mask.astype(dtype)}


def optimized(model, **options):
    return qpasses.optimize(model, target="onnxruntime", **options).to_proto()


def result_of(model, feeds):
    return outputs_of(model, **feeds)["y"]


def computed_tokens(model, feeds):
    """Count the tokens that the packed model keeps."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    (listed,) = (node.output[0] for node in model.graph.node if node.op_type == "NonZero")
    probe.graph.output.add(name=listed)
    return outputs_of(probe, **feeds)[listed].size


def is_packed(model):
    operators = {node.op_type for node in model.graph.node}
    return "NonZero" in operators and operators.isdisjoint({"Softmax", "Attention"})
