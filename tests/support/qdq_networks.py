"""Small quantized networks in the forms that quantizers write."""

import numpy as np
import onnx

from qpasses.graph.inference.engine import Inference
from qpasses.model.normalize import to_ir
from qpasses.model.stored import read
from qpasses.testing import parse_model


def inferred(model):
    working = to_ir(read(model))
    Inference().infer_model(working)
    return working.graph


def with_constants(model, **arrays):
    for tensor in model.graph.initializer:
        if tensor.name in arrays:
            tensor.CopyFrom(onnx.numpy_helper.from_array(arrays[tensor.name], tensor.name))
    return model


class Network:
    """Writes Q/DQ text: `pair` quantizes a value, and `weight` adds a quantized constant."""

    def __init__(self, codes="int8", zero_point=0, per_channel=False, domain=""):
        self._per_channel, self._domain = per_channel, domain
        self._constants = [f"{codes} z = {{{zero_point}}}"]
        self._nodes, self._weights = [], {}

    def constant(self, declaration):
        name = f"c{len(self._constants)}"
        self._constants.append(declaration.replace("=", f"{name} =", 1))
        return name

    def node(self, text):
        name = f"v{len(self._nodes)}"
        self._nodes.append(f"{name} = {text}")
        return name

    def pair(self, text, scale=0.05):
        parameters = f"{self.constant(f'float = {{{scale}}}')}, z"
        codes = self.node(f"{self._domain}QuantizeLinear({self.node(text)}, {parameters})")
        return self.node(f"{self._domain}DequantizeLinear({codes}, {parameters})")

    def weight(self, *shape, axis):
        codes = self.constant(f"int8[{','.join(map(str, shape))}] = {{...}}")
        drawn = np.random.default_rng(len(self._weights)).normal(0, 18, shape)
        self._weights[codes] = drawn.clip(-64, 64).astype(np.int8)
        count = shape[axis] if self._per_channel else 1
        size, layout = (f"[{count}]", f"<axis = {axis}>") if self._per_channel else ("", "")
        scale = self.constant(f"float{size} = {{{', '.join(['0.008'] * count)}}}")
        zero = self.constant(f"int8{size} = {{{', '.join('0' * count)}}}")
        return self.node(f"{self._domain}DequantizeLinear{layout}({codes}, {scale}, {zero})")

    def model(self, inputs, output, result, opset):
        nodes = "\n".join([*self._nodes, f"y = Identity({result})"])
        text = f"g ({inputs}) => ({output} y) <{', '.join(self._constants)}> {{ {nodes} }}"
        return with_constants(parse_model(text, opset), **self._weights)


def residual_network(opset=17, **form):
    """Four layers: a stem, a residual block and a classifier."""
    net = Network(**form)

    def conv(x, channels):
        weight = net.weight(8, channels, 3, 3, axis=0)
        return net.pair(f"Conv<pads = [1, 1, 1, 1]>({x}, {weight})")

    stem = net.pair(f"Relu({conv(net.pair('Identity(x)'), 4)})")
    pooled = net.pair(f"MaxPool<kernel_shape = [2, 2], strides = [2, 2]>({stem})")
    block = conv(net.pair(f"Relu({conv(pooled, 8)})"), 8)
    total = net.pair(f"Add({block}, {pooled})")
    flat = net.pair(f"Flatten({total})")
    scores = net.pair(f"Gemm<transB = 1>({flat}, {net.weight(10, 128, axis=0)})", 0.1)
    return net.model("float[N,4,8,8] x", "float[N,10]", scores, opset)


def attention_network(opset=17, **form):
    """Six layers: an embedding, one attention head and a GELU."""
    net = Network(**form)
    x = net.pair(f"Gather({net.weight(50, 16, axis=0)}, ids)", 0.008)
    q, k, v = (net.pair(f"MatMul({x}, {net.weight(16, 16, axis=1)})", 0.004) for _ in range(3))
    keys = net.pair(f"Transpose<perm = [0, 2, 1]>({k})", 0.004)
    scores = net.pair(f"MatMul({q}, {keys})", 0.002)
    mixed = net.pair(f"MatMul({net.pair(f'Softmax<axis = 2>({scores})', 0.008)}, {v})", 0.002)
    wide = net.pair(f"MatMul({mixed}, {net.weight(16, 32, axis=1)})", 0.002)
    root, one = net.constant("float = {1.4142135}"), net.constant("float = {1}")
    erf = net.node(f"Erf({net.node(f'Div({wide}, {root})')})")
    gelu = net.pair(f"Mul({wide}, {net.node(f'Add({erf}, {one})')})", 0.002)
    return net.model("int64[B,S] ids", "float[B,S,32]", gelu, opset)
