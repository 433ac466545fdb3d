"""A small model of each form that a quantized graph takes."""

import re
from dataclasses import dataclass
from itertools import product

import numpy as np
import onnx
import onnx_ir as ir

from qpasses.testing import parse_model

MS = "com.microsoft."
MATRIX, BATCH, IMAGE = "float[4,32] x", "float[2,4,32] x", "float[2,4,6,6] x"
PAD = "kernel_shape=[3,3], pads=[1,1,1,1]"


@dataclass(frozen=True)
class Form:
    name: str
    inputs: str
    constants: str
    body: str
    """Computes the float output `y`."""
    opset: int = 21

    def model(self, full_range=False):
        constants = f"<{self.constants}>" if self.constants else ""
        text = f"g ({self.inputs}) => (float[] y) {constants} {{ {self.body} }}"
        model = parse_model(text, self.opset)
        read = set(re.findall(r"\w+", self.body))
        used = [one for one in model.graph.initializer if one.name in read]
        used = used if full_range else list(map(_unsaturating, used))
        model.graph.ClearField("initializer")
        model.graph.ClearField("value_info")
        model.graph.output[0].type.tensor_type.ClearField("shape")
        model.graph.initializer.extend(used)
        return model

    def sample(self):
        rng = np.random.default_rng(0)
        return {
            value.name: rng.normal(
                0, 1.5, [size if isinstance(size, int) else 2 for size in value.shape]
            ).astype(np.float32)
            for value in ir.from_proto(self.model()).graph.inputs
        }


def _unsaturating(tensor):
    """Without VNNI, integer kernels saturate on int8 weights of more than 7 bits."""
    if tensor.name != "w" or tensor.data_type != onnx.TensorProto.INT8:
        return tensor
    return onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) // 2, "w")


def params(name, kind, scale=0.0213, zero=None):
    """The constants `<name>s` and `<name>z`."""
    usual = {"uint8": 120, "int8": -6, "int16": -6, "uint16": 30000, "uint4": 8}.get(kind, 0)
    return f"float {name}s = {{{scale}}}, {kind} {name}z = {{{usual if zero is None else zero}}}"


def pair(source, result, name):
    return (
        f"{result}_codes = QuantizeLinear({source}, {name}s, {name}z) "
        f"{result} = DequantizeLinear({result}_codes, {name}s, {name}z) "
    )


def listed(numbers):
    return ", ".join(map(str, numbers))


def weight(kind, shape, per_channel):
    """`w`, `ws`, `wz`, and the int32 bias `b` with its scale `bs`, for 8 output channels."""
    scales = 0.002 * (1 + np.arange(8 if per_channel else 1) / 7)
    size, zero = "[8]" if per_channel else "", 131 if kind == "uint8" else 0
    return (
        f"{kind}[{shape}] w = {{...}}, float{size} ws = {{{listed(scales)}}}, "
        f"{kind}{size} wz = {{{listed([zero] * len(scales))}}}, int32[8] b = {{...}}, "
        f"float{size} bs = {{{listed(scales * 0.0213)}}}"
    )


def quantizers():
    for kind in ("uint8", "int8", "int16", "uint16", "int4", "uint4", "float8e4m3fn"):
        scale = 0.00005 if "16" in kind else 0.3 if "4" in kind else 0.0213
        constants = params("a", kind, scale) + ", float[32,8] f = {...}"
        yield Form(f"{kind} pair", MATRIX, constants, pair("x", "d", "a") + "y = MatMul(d, f)")
    int8 = params("a", "int8")
    contrib = pair("x", "y", "a").replace("= ", f"= {MS}")
    yield Form("contrib pair", MATRIX, int8, contrib, opset=17)
    yield Form("negative scale", MATRIX, params("a", "int8", -0.0213), pair("x", "y", "a"))
    yield Form(
        "pair per axis", IMAGE, "float[4] s = {0.01, 0.02, 0.03, 0.04}, int8[4] z = {1, 9, -3, 0}",
        "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)",
    )  # fmt: skip
    yield Form(
        "pair in blocks", MATRIX, "float[4,2] scale = {...}, int8[4,2] z = {1,2,3,4,5,6,7,8}",
        "q = QuantizeLinear<block_size=16>(x, scale, z) "
        "y = DequantizeLinear<block_size=16>(q, scale, z)",
    )  # fmt: skip
    yield Form(
        "output_dtype", MATRIX, int8,
        "q = QuantizeLinear<output_dtype=3>(x, as) y = DequantizeLinear(q, as)",
    )  # fmt: skip
    yield Form(
        "dynamic pair", MATRIX, "",
        "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    )  # fmt: skip
    for zero in (0, -6):
        yield Form(
            f"mask, zero point {zero}", MATRIX,
            params("a", "int8", zero=zero) + ", float one = {1}, float lowest = {-3.4e38}",
            "seen = Less(x, as) mask = Cast<to=1>(seen) hidden = Sub(one, mask) "
            "bias = Mul(hidden, lowest) scores = Add(x, bias) " + pair("scores", "y", "a"),
        )  # fmt: skip
    yield Form(
        "quantized constant", IMAGE,
        f"{int8}, {params('c', 'int8', 0.004, -128)}, {params('o', 'int8')}, float[6] c = {{...}}",
        pair("x", "d", "a") + pair("c", "k", "c") + "m = Mul(d, k) " + pair("m", "y", "o"),
    )  # fmt: skip


def weights():
    layouts = {
        "per tensor": ("", ""),
        "per column": ("[8]", "<axis=1>"),
        "per row": ("[32]", "<axis=0>"),
        "blocks of rows": ("[2,8]", "<axis=0, block_size=16>"),
        "blocks of columns": ("[32,2]", "<axis=1, block_size=4>"),
        "a short block": ("[3,8]", "<axis=0, block_size=12>"),
    }
    for kind, (layout, (shape, attributes)) in product(("int8", "uint4"), layouts.items()):
        scale, zero = ("{...}", "{...}") if shape else ("{0.1}", "{1}")
        yield Form(
            f"{kind} weight, {layout}", MATRIX,
            f"{kind}[32,8] w = {{...}}, float{shape} scale = {scale}, {kind}{shape} z = {zero}",
            f"d = DequantizeLinear{attributes}(w, scale, z) y = MatMul(x, d)",
        )  # fmt: skip
    for kind in ("int2", "int16", "float8e4m3fn", "float8e4m3fnuz"):
        yield Form(
            f"{kind} weight", MATRIX, f"{kind}[32,8] w = {{...}}, float s = {{0.1}}",
            "d = DequantizeLinear(w, s) y = MatMul(x, d)", opset=25 if kind == "int2" else 21,
        )  # fmt: skip
    yield Form(
        "float8 weight in blocks", MATRIX, "float8e5m2[32,8] w = {...}, float[2,8] scale = {...}",
        "d = DequantizeLinear<axis=0, block_size=16>(w, scale) y = MatMul(x, d)",
    )  # fmt: skip
    layers = {"Gemm": "y = Gemm<transB=1>(x, d)", "MatMul": "t = Transpose(d) y = MatMul(x, t)"}
    for shape, (name, layer) in product(("8,1", "32"), layers.items()):
        yield Form(
            f"Cast and Mul by [{shape}], {name}", MATRIX,
            f"int8[8,32] w = {{...}}, float[{shape}] scale = {{...}}",
            f"c = Cast<to=1>(w) d = Mul(c, scale) {layer}",
        )  # fmt: skip
    for name, bits, zero, rest in (
        ("4 bits", 4, "uint8[8]", ""),
        ("8 bits", 8, "uint8[16]", ""),
        ("2 bits", 2, "uint8[8]", ""),
        ("zero points", 4, "uint8[8]", ", z"),
        ("float zero points", 4, "float[16]", ", z"),
        ("a bias", 4, "uint8[8]", ', "", "", b'),
    ):
        yield Form(
            f"MatMulNBits, {name}", "float[2,4,64] x",
            f"uint8[8,2,{4 * bits}] w = {{...}}, float[16] scale = {{...}}, {zero} z = {{...}}, "
            "float[8] b = {...}",
            f"y = {MS}MatMulNBits<K=64, N=8, bits={bits}, block_size=32>(x, w, scale{rest})",
        )  # fmt: skip
    yield Form(
        "GatherBlockQuantized", "float[2,32] x",
        "int4[8,32] w = {...}, float[8,2] scale = {...}, int64[2] rows = {1, 5}",
        f"g = {MS}GatherBlockQuantized<block_size=16>(w, rows, scale) y = Add(g, x)",
    )  # fmt: skip


def unit(axis, call):
    """A layer between quantizers: of the input `d`, the weight `e` and perhaps the bias `c`."""
    bias = "c = DequantizeLinear<axis=0>(b, bs) " if ", c)" in call else ""
    operands = pair("x", "d", "a") + f"e = DequantizeLinear<axis={axis}>(w, ws, wz) " + bias
    return f"{operands} m = {call} {pair('m', 'y', 'o')}"


def layers():
    pairs = [("uint8", "int8", False), ("uint8", "uint8", False), ("int8", "int8", True)]
    for kind, stored, per_channel in [*pairs, ("uint8", "int8", True)]:
        ends = f"{params('a', kind)}, {params('o', kind, 0.0331)}, float[8] fb = {{...}}, "
        codes, real = "q = QuantizeLinear(x, as, az) ", " y = DequantizeLinear(m, os, oz)"
        operands = "q, as, az, w, ws, wz"
        for name, inputs, shape, body in (
            ("Q/DQ Conv", IMAGE, "8,4,3,3", unit(0, f"Conv<{PAD}>(d, e, c)")),
            ("Q/DQ MatMul", BATCH, "32,8", unit(1, "MatMul(d, e)")),
            ("Q/DQ Gemm", MATRIX, "8,32", unit(0, "Gemm<transB=1>(d, e, c)")),
            ("QLinearConv", IMAGE, "8,4,3,3",
             f"{codes} m = QLinearConv<{PAD}>({operands}, os, oz, b) {real}"),
            ("QLinearMatMul", BATCH, "32,8",
             f"{codes} m = QLinearMatMul({operands}, os, oz) {real}"),
            ("QGemm", MATRIX, "8,32",
             f"{codes} m = {MS}QGemm<transB=1>({operands}, b, os, oz) {real}"),
            ("MatMulIntegerToFloat", BATCH, "32,8",
             f"{codes} y = {MS}MatMulIntegerToFloat(q, w, as, ws, az, wz, fb)"),
        ):  # fmt: skip
            title = f"{name}, {kind} x {stored}{' per channel' if per_channel else ''}"
            yield Form(title, inputs, ends + weight(stored, shape, per_channel), body)


def dynamic_layers():
    start, end = "q, s, z = DynamicQuantizeLinear(x) ", " c = Cast<to=1>(m) y = Mul(c, s)"
    for kind in ("int8", "uint8"):
        matrix, kernel = weight(kind, "32,8", True), weight(kind, "8,4,3,3", False)
        matmul, conv = "m = MatMulInteger(q, w, z, wz)", f"m = ConvInteger<{PAD}>(q, w, z, wz)"
        yield Form(f"MatMulInteger, {kind}", BATCH, matrix, start + matmul + end)
        yield Form(f"ConvInteger, {kind}", IMAGE, kernel, start + conv + end)
    blank = ("z, wz", '"", wz')
    yield Form("MatMulInteger, a blank", BATCH, matrix, start + matmul.replace(*blank) + end)
    yield Form("ConvInteger, a blank", IMAGE, kernel, start + conv.replace(*blank) + end)
    yield Form("MatMulInteger, 1-D", MATRIX, weight("int8", "32", False), start + matmul + end)
    yield Form(
        "MatMulInteger, a batch of zero points", BATCH,
        "uint8[2,32,8] w = {...}, uint8[2,1,8] wz = {...}", start + matmul + end,
    )  # fmt: skip
    yield Form(
        "DynamicQuantizeMatMul", BATCH, matrix, f"y = {MS}DynamicQuantizeMatMul(x, w, ws, wz)"
    )
    yield Form(
        "MatMulIntegerToFloat, several input scales", "float[8,8] x", weight("uint8", "8,8", True),
        f"{start} y = {MS}MatMulIntegerToFloat(q, w, ws, s, z, wz)",
    )  # fmt: skip
    yield Form(
        "QLinearMatMul, 1-D", "float[32] x",
        f"{weight('int8', '32,8', False)}, {params('o', 'uint8')}",
        f"{start} m = QLinearMatMul(q, s, z, w, ws, wz, os, oz) y = DequantizeLinear(m, os, oz)",
    )  # fmt: skip


def units():
    constants = (
        f"{params('a', 'int8')}, {params('b', 'int8', 0.0311, -128)}, "
        f"{params('o', 'int8', 0.0471)}, "
        "int64[8] pads = {0,0,1,1,0,0,1,1}, float[4] twice = {1,1,2,2}, int8[4,4,1,1] w = {...}, "
        "float ws = {0.004}, int8 wz = {0}, int32[4] b = {...}, float bias_scale = {0.00003}"
    )
    for call in (
        "Add(d, e)", "Mul(d, e)", "Sub(d, e)", "Div(d, e)", "Max(d, e)", "Min(d, e)", "Mean(d, e)",
        "PRelu(d, e)", "Concat<axis=1>(d, e)", "Relu(d)", "Sigmoid(d)", "Softmax(d)",
        "LogSoftmax(d)", "GlobalAveragePool(d)", f"MaxPool<{PAD}>(d)", f"AveragePool<{PAD}>(d)",
        'Resize(d, "", twice)', 'Resize<mode="nearest">(d, "", twice)',
    ):  # fmt: skip
        second = "v = Exp(x) u = Add(v, os) " + pair("u", "e", "b") if ", e)" in call else ""
        body = pair("x", "d", "a") + second + f"m = {call} " + pair("m", "y", "o")
        yield Form(f"Q/DQ {call}", IMAGE, constants, body)
    yield Form(
        "AveragePool that counts padding", IMAGE, constants,
        pair("x", "d", "a") + f"y = AveragePool<{PAD}, count_include_pad=1>(d)",
    )  # fmt: skip
    yield Form(
        "Conv with a bias scale of its own", IMAGE, constants,
        pair("x", "d", "a") + "e = DequantizeLinear(w, ws, wz) c = DequantizeLinear(b, bias_scale) "
        "m = Conv(d, e, c) " + pair("m", "y", "o"),
    )  # fmt: skip
    for call in ("Pad(q, pads, az)", "Pad(q, pads)", f"MaxPool<{PAD}>(q)", "Transpose(q)"):
        body = f"q = QuantizeLinear(x, as, az) m = {call} y = DequantizeLinear(m, as, az)"
        yield Form(f"codes through {call}", IMAGE, constants, body)


def chains():
    """Forms that a runtime gets right one by one, and wrong as it fuses them."""
    for kind in ("int8", "uint8"):
        constants = ", ".join([
            params("a", kind), params("b", kind, 0.0113), params("c", kind, 0.0271),
            params("o", kind, 0.0331), params("p", kind, 0.0041, -128 if kind == "int8" else 0),
            params("w", "int8", 0.002, 0), "float[4] bias = {...}, float[1,1,4] token = {...}",
            "int64[2] ones = {1, 1}, int64[3] flat = {0, 4, 36}",
        ])  # fmt: skip
        start = pair("x", "d", "a") + "k = DequantizeLinear(w, ws, wz) "
        second = start + "v = Sin(x) " + pair("v", "e", "b")
        conv = start + "m = Conv(d, k, bias) " + pair("m", "f", "c")
        joined = second + "j = Concat<axis=1>(d, e) " + pair("j", "f", "c")
        end = pair("g", "y", "o")
        for name, inputs, shape, body in (
            ("Concat, Conv", IMAGE, "4,8,1,1", f"{joined} g = Conv(f, k) {end}"),
            ("Concat, MatMul", IMAGE, "6,6", f"{joined} g = MatMul(f, k) {end}"),
            ("Conv, Sigmoid", IMAGE, "4,4,1,1", f"{conv} g = Sigmoid(f) {pair('g', 'y', 'p')}"),
            ("Conv, SiLU", IMAGE, "4,4,1,1",
             f"{conv} s = Sigmoid(f) {pair('s', 't', 'p')} g = Mul(f, t) {end}"),
            ("a residual block", IMAGE, "4,4,1,1",
             f"{conv} u = Conv(f, k) {pair('u', 't', 'b')} s = Add(f, t) g = Relu(s) {end}"),
            ("Conv, float MaxPool", IMAGE, "4,4,1,1", f"{conv} s = Sin(f) y = MaxPool<{PAD}>(s)"),
            ("QLinearConv, QLinearSigmoid", IMAGE, "4,4,1,1",
             "q = QuantizeLinear(x, as, az) m = QLinearConv(q, as, az, w, ws, wz, cs, cz) "
             f"s = {MS}QLinearSigmoid(m, cs, cz, ps, pz) y = DequantizeLinear(s, ps, pz)"),
            ("patches and a class token", "float[n,4,6,6] x", "4,4,1,1",
             f"{conv} r = Reshape(f, flat) patches = Transpose<perm=[0,2,1]>(r) "
             "batch = Shape<end=1>(x) size = Concat<axis=0>(batch, ones) "
             "first = Expand(token, size) y = Concat<axis=1>(first, patches)"),
        ):  # fmt: skip
            yield Form(f"{name}, {kind}", inputs, f"{constants}, int8[{shape}] w = {{...}}", body)
    yield Form(
        "attention scores and a factor per head", IMAGE,
        f"{params('a', 'int8', 0.05, 0)}, {params('o', 'int8', 0.1531, 0)}, "
        "float[4,1,1] k = {...}",
        pair("x", "d", "a") + "m = MatMul(d, d) " + pair("m", "f", "o") + "g = Mul(f, k) "
        + pair("g", "y", "o"),
    )  # fmt: skip


def qlinear_operators():
    constants = ", ".join([
        params("a", "uint8"), params("b", "uint8", 0.0311, 90), params("o", "uint8", 0.0171),
        params("p", "uint8", 1 / 256, 0), "bool[6] pick = {1, 0, 1, 1, 0, 0}",
    ])  # fmt: skip
    for call in (
        "Add(q, as, az, r, bs, bz, os, oz)", "Mul(q, as, az, r, bs, bz, os, oz)",
        "Concat<axis=1>(os, oz, q, as, az, r, bs, bz)", "Where(pick, q, as, az, r, bs, bz, os, oz)",
        "Sigmoid(q, as, az, os, oz)", "LeakyRelu<alpha=0.1>(q, as, az, os, oz)",
        "Softmax<axis=-1, opset=13>(q, as, az, ps, pz)",
        "Softmax<axis=1, opset=11>(q, as, az, ps, pz)",
        "GlobalAveragePool<channels_last=0>(q, as, az, os, oz)",
        "GlobalAveragePool<channels_last=1>(q, as, az, os, oz)",
        "AveragePool<kernel_shape=[3,3]>(q, as, az, os, oz)",
        f"AveragePool<{PAD}>(q, as, az, os, oz)",
    ):  # fmt: skip
        second = "v = Sin(x) r = QuantizeLinear(v, bs, bz) " if " r," in call else ""
        result = "ps, pz" if "ps" in call else "os, oz"
        yield Form(
            f"QLinear{call.partition('(')[0]}", IMAGE, constants,
            f"q = QuantizeLinear(x, as, az) {second} m = {MS}QLinear{call} "
            f"y = DequantizeLinear(m, {result})",
        )  # fmt: skip


def float_fusions():
    constants = (
        "float[32] g = {...}, float[32] b = {...}, float[32,48] qkv = {...}, float[48] c = {...}, "
        "int32[2,4] mask = {1,1,1,0,1,1,0,0}, int64[2,4] at = {0,1,2,3,0,1,2,3}, "
        "float[4,8] cos = {...}, float[4,8] sin = {...}, float[4,4,3,3] kernel = {...}, "
        "int32[2] last = {3, 3}, int32 length = {4}"
    )
    for call in (
        "Gelu(x)", "FastGelu(x, b)", "BiasGelu(x, b)", "QuickGelu<alpha=1.5>(x)",
        "SkipLayerNormalization<epsilon=1e-5>(x, x, g, b)",
        "SkipSimplifiedLayerNormalization<epsilon=1e-5>(x, x, g)",
        "FusedMatMul<transB=1, alpha=0.3>(x, x)",
        "FusedMatMul<transB=1, transBatchA=1, transBatchB=1>(x, x)",
        "Attention<num_heads=2>(x, qkv, c, mask)", "Attention<num_heads=2, scale=0.01>(x, qkv, c)",
        "MultiHeadAttention<num_heads=2>(x, x, x)",
        'MultiHeadAttention<num_heads=2>(x, x, x, "", mask)',
        "MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x)",
        "RotaryEmbedding(x, at, cos, sin)",
        "RotaryEmbedding<interleaved=0, num_heads=2, rotary_embedding_dim=16>(x, at, cos, sin)",
    ):  # fmt: skip
        yield Form(call, BATCH, constants, f"y = {MS}{call}", opset=17)
    for name, inputs, body in (
        ("FusedConv", IMAGE, f'y = {MS}FusedConv<activation="Relu">(x, kernel)'),
        ("FusedGemm, Relu", MATRIX, f'y = {MS}FusedGemm<activation="Relu">(x, qkv, c)'),
        ("FusedGemm, Tanh", MATRIX, f'y = {MS}FusedGemm<activation="Tanh">(x, qkv, c)'),
        ("GroupQueryAttention", BATCH,
         f'y, k, v = {MS}GroupQueryAttention<num_heads=2, kv_num_heads=2>'
         '(x, x, x, "", "", last, length)'),
        ("SkipSimplifiedLayerNormalization and its sum", BATCH,
         f'n, "", "", s = {MS}SkipSimplifiedLayerNormalization<epsilon=1e-5>(x, x, g, b) '
         'y = Add(n, s)'),
        ("SimplifiedLayerNormalization", BATCH,
         "y = SimplifiedLayerNormalization<epsilon=1e-5>(x, g)"),
    ):  # fmt: skip
        yield Form(name, inputs, constants, body, opset=17)
    yield Form(
        "EmbedLayerNormalization", BATCH,
        f"{constants}, float[8,32] words = {{...}}, float[6,32] places = {{...}}",
        f"e, n = {MS}EmbedLayerNormalization<epsilon=1e-5>"
        "(mask, mask, words, places, words, g, b, mask) y = Add(e, x)", opset=17,
    )  # fmt: skip
    yield Form("Flatten of free sizes", "float[n,m,3] x", "", "y = Flatten<axis=2>(x)")
    yield Form(
        "positions times a free size", "float[n,m] x",
        "int64 zero = {0}, int64 one = {1}, int64[1] last = {1}",
        "s = Shape(x) rows = Gather(s, zero) width = Gather(s, last) r = Range(zero, rows, one) "
        "column = Unsqueeze(r, last) starts = Mul(column, width) c = Cast<to=1>(starts) "
        "y = Add(x, c)",
    )  # fmt: skip


def arithmetic_by_channel():
    factors = "0.5313, 1.1217, 1.2931, 1.4871"
    constants = (
        f"{params('a', 'uint8')}, float[4,1,1] k = {{{factors}}}, float[4] across = {{...}}, "
        "float[6,1] down = {...}, int64[2] rows = {-1, 16}, int64[2] items = {0, 96}"
    )
    for call in (
        "Add(r, across)",
        "Add(r, down)",
        "Add(r, k)",
        "Reshape(r, rows)",
        "Reshape(r, items)",
    ):
        body = pair("x", "d", "a") + f"r = Div(d, k) y = {call}"
        yield Form(f"Div by channel, {call}", "float[n,4,6,4] x", constants, body)


def movement_of_codes():
    constants = (
        f"{params('a', 'uint8')}, {params('b', 'uint8')}, {params('c', 'int8')}, "
        "int64[8] p = {0,0,1,0,0,0,1,0}, int64[1] rows = {1}, int64[1] last = {3}, "
        "float high = {-0.2}"
    )
    first = pair("x", "d", "a")
    for name, body in {
        "Pad between shared quantizers": "r = Pad(d, p) " + pair("r", "y", "a"),
        "ReduceSum between shared quantizers": "r = ReduceSum(d, last) " + pair("r", "y", "a"),
        "ReduceSum along the last axis": "y = ReduceSum(d, last)",
        "ReduceMean across rows": "y = ReduceMean(d, rows)",
        "Clip below 0": 'y = Clip(d, "", high)',
        "Tanh from uint8 to int8": "r = Tanh(d) " + pair("r", "y", "c"),
    }.items():
        yield Form(name, "float[n,32,4,4] x", constants, first + body)
    yield Form("ReduceMean over tokens", BATCH, constants, first + "y = ReduceMean(d, rows)")
    yield Form(
        "LayerNormalization of a quiet residual sum",
        BATCH,
        f"{params('a', 'uint8', 5e-5)}, {params('b', 'uint8')}, float quiet = {{0.001}}, "
        f"float[32] gain = {{{listed(np.ones(32))}}}",
        f"m = Mul(x, quiet) {pair('m', 'd', 'a')} t = Abs(m) s = Add(t, d) "
        f"r = LayerNormalization(s, gain) {pair('r', 'y', 'b')}",
    )


def other_exporters():
    numbers = "float k = {0.044715}, float c = {0.7978846}, float one = {1}, float half = {0.5}"
    yield Form(
        "GELU with a cube of products", BATCH, numbers,
        "a = Mul(k, x) b = Mul(x, a) m = Mul(x, b) s = Add(x, m) u = Mul(c, s) t = Tanh(u) "
        "p = Add(one, t) h = Mul(half, p) y = Mul(x, h)", opset=15,
    )  # fmt: skip
    yield Form("Squeeze without axes", "float[4,1,8] x", "", "y = Squeeze(x)", opset=12)
    yield Form("Pad that crops", MATRIX, "int64[4] p = {-1, 1, 0, -2}", "y = Pad(x, p)")
    lists = (
        "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] back = {-1}, "
        "int64[1] far = {1000000000}, int64[1] start = {-9223372036854775807}, int32[2] k = {3, 4}"
    )
    for name, body in {
        "Slice to a far end": "y = Slice(x, one, far, zero)",
        "Slice of every other row": "y = Slice(x, zero, far, zero, two)",
        "Slice backwards": "y = Slice(x, back, start, zero, back)",
        "sizes in int32": "s = Shape(x) i = Cast<to=6>(s) r = Slice(i, zero, one) "
        "j = Concat<axis=0>(r, k) t = Cast<to=7>(j) y = Expand(x, t)",
    }.items():
        yield Form(name, "float[n,1,4] x", lists, body)
    yield Form(
        "Concat of a free size and a fixed one", "float[1,4,n] x", "int64[1] last = {2}",
        "m = MaxPool<kernel_shape=[2], strides=[2]>(x) r = ReduceMin(x, last) "
        "y = Concat<axis=1>(m, r)",
    )  # fmt: skip


def free_sizes():
    numbers = (
        "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3}, "
        "int64 axis = {0}, int64[1] flat = {-1}, float[3] twice = {1, 1, 2}, "
        "float[3] third = {1, 1, 0.33333334}, float[1] unit = {1}"
    )
    rows = "n = Shape<start=2>(x) "
    for name, body in {
        "Pad by a size": rows + "p = Concat<axis=0>(zero, n, zero, zero, one, zero) y = Pad(x, p)",
        "Pad that crops by a size": rows + "d = Sub(n, three) "
        "p = Concat<axis=0>(zero, d, zero, zero, d, zero) y = Pad(x, p)",
        "Reshape to two sums": rows + "a = Add(n, one) b = Add(n, two) c = Add(n, three) "
        "d = Mul(n, c) all = Add(d, two) s = Squeeze(all) m = Squeeze(one) r = Range(axis, s, m) "
        "f = Cast<to=1>(r) t = Concat<axis=0>(a, b) y = Reshape(f, t)",
        "Equal of a size": rows + "c = Equal(n, two) m = Neg(x) y = Where(c, m, x)",
        "Mask of positions": rows + "s = Squeeze(n) m = Squeeze(one) r = Range(axis, s, m) "
        "c = Less(r, s) o = Neg(unit) y = Where(c, o, unit)",
        "Causal mask": rows + "s = Squeeze(n) m = Squeeze(one) r = Range(axis, s, m) "
        "q = Unsqueeze(r, one) c = LessOrEqual(r, q) t = Transpose<perm=[0, 2, 1]>(x) "
        "p = MatMul(t, x) y = Where(c, p, unit)",
        "If on a size": rows
        + "c = Equal(n, two) y = If(c) <then_branch = t () => (float[1,4,n] a) "
        "{ a = Neg(x) }, else_branch = e () => (float[1,4,n] b) { b = Tanh(x) }>",
        "Resize of a signal": 'y = Resize<mode="nearest">(x, "", twice)',
        "Resize to a third": "w = Concat<axis=2>(x, x, x, x, x) "
        'y = Resize<mode="linear">(w, "", third)',
        "Concat of a resampled signal": "m = MaxPool<kernel_shape=[2], strides=[2]>(x) "
        'u = Resize<mode="nearest">(m, "", twice) y = Concat<axis=1>(u, x)',
        "Slice to a size beyond the end": rows + "e = Add(n, three) y = Slice(twice, zero, e)",
        "CumSum of rounded durations": "f = Reshape(x, flat) i = Cast<to=7>(f) "
        "s = CumSum(i, axis) y = Cast<to=1>(s)",
    }.items():
        yield Form(name, "float[1,4,n] x", numbers, body)


def rare_attributes():
    numbers = (
        "int64[4] p = {0, 1, 0, 2}, int64[4] crop = {0, -1, 0, 2}, float high = {0.7}, "
        "float low = {-0.2}, int64 two = {2}, int64 eight = {8}, bool go = {1}, "
        "int64[1] zero = {0}, int64[1] last = {2}, float[32] start = {...}, "
        "float[4] scales = {1, 2, 2, 1}, float far = {1000}, " + params("a", "uint8")
    )
    loop = (
        "Loop(two, go, x) <body = b (int64 i, bool c, float[4,32] v) => (bool d, float[4,32] r) "
        "{ d = Identity(c) r = Tanh(v) }>"
    )
    for name, body in {
        "Pad of edges": 'y = Pad<mode="edge">(x, p)',
        "Pad of edges with a fill value": 'y = Pad<mode="edge">(x, p, high)',
        "Pad of edges that crops": 'y = Pad<mode="edge">(x, crop)',
        "Pad that wraps": 'y = Pad<mode="wrap">(x, p)',
        "Clip with inverted bounds": "y = Clip(x, high, low)",
        "sum of no rows": "e = Slice(x, zero, zero) s = ReduceSum(e, zero) y = Add(x, s)",
        "Loop to an output": f"y = {loop}",
        "Loop to an inner value": f"l = {loop} y = Neg(l)",
        "Scan backward": "s, h = Scan<num_scan_inputs=1, scan_input_directions=[1], body = b "
        "(float[32] a, float[32] r) => (float[32] t, float[32] u) { t = Add(a, r) u = Tanh(t) }>"
        "(start, x) y = Neg(h)",
        "STFT of rank 2": 'y = STFT(x, two, "", eight)',
        "ReduceMax into an asymmetric pair": "r = ReduceMax(x, zero) " + pair("r", "y", "a"),
        "ReduceMin into an asymmetric pair": "r = ReduceMin(x, zero) " + pair("r", "y", "a"),
        "STFT": 'u = Unsqueeze(x, last) y = STFT(u, two, "", eight)',
    }.items():
        yield Form(name, MATRIX, numbers, body)
    yield Form(
        "Resize with channels last", IMAGE, numbers, 'y = Resize<mode="linear">(x, "", scales)'
    )
    body = "m = Add(x, far) y = InstanceNormalization(m, scales, scales)"
    yield Form("InstanceNormalization of a large mean", IMAGE, numbers, body)


FAMILIES = (
    free_sizes,
    rare_attributes,
    movement_of_codes,
    other_exporters,
    arithmetic_by_channel,
    quantizers,
    weights,
    layers,
    dynamic_layers,
    units,
    chains,
    qlinear_operators,
    float_fusions,
)
FORMS = [form for family in FAMILIES for form in family()]
