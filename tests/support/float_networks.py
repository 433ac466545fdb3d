"""Small float models for `quantize`, each with a source of samples."""

import numpy as np
import onnx

from qpasses.testing import parse_model

WIDTH, VOCABULARY = 128, 1024


def with_weights(text, opset=17, **shapes):
    """Parse a graph, and give it Gaussian weights that keep its activations near 1."""
    rng, model = np.random.default_rng(0), parse_model(text, opset)
    for name, shape in shapes.items():
        weight = shape
        if isinstance(shape, tuple):
            weight = rng.normal(0, (np.prod(shape[1:]) if shape[2:] else shape[0]) ** -0.5, shape)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weight), name))
    return model


def gaussian(count, seed=0, **shapes):
    rng = np.random.default_rng(seed)
    return [
        {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        for _ in range(count)
    ]


def outlier_block():
    """A feed-forward block in which two channels are a hundred times the others, as in BERT."""
    gain = np.ones(WIDTH)
    gain[[3, 77]] = 100
    up = np.random.default_rng(1).normal(0, WIDTH**-0.5, (WIDTH, 4 * WIDTH)) / gain[:, None]
    return with_weights(
        f"""g (float[batch, length, {WIDTH}] x) => (float[batch, length, {WIDTH}] y) {{
          normal = LayerNormalization(x, gain)
          [up] wide = MatMul(normal, up)
          active = Relu(wide)
          [down] y = MatMul(active, down)
        }}""",
        gain=gain,
        up=up,
        down=(4 * WIDTH, WIDTH),
    )


def tokens(count, seed=0):
    return gaussian(count, seed, x=(1, 48, WIDTH))


def residual_network():
    return with_weights(
        """g (float[batch, 3, 24, 24] image) => (float[batch, 32, 12, 12] y) {
          [stem] a = Conv<pads = [1, 1, 1, 1]>(image, stem)
          x = Relu(a)
          [first] b = Conv<pads = [1, 1, 1, 1]>(x, first)
          c = Relu(b)
          [second] d = Conv<pads = [1, 1, 1, 1]>(c, second)
          e = Add(d, x)
          f = Relu(e)
          pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(f)
          [head] y = Conv<pads = [1, 1, 1, 1]>(pooled, head)
        }""",
        stem=(32, 3, 3, 3),
        first=(32, 32, 3, 3),
        second=(32, 32, 3, 3),
        head=(32, 32, 3, 3),
    )


def images(count, seed=0):
    return gaussian(count, seed, image=(1, 3, 24, 24))


def tied_language_model():
    return with_weights(
        f"""g (int64[batch, length] input_ids) => (float[batch, length, {VOCABULARY}] logits) {{
          [embed] x = Gather(table, input_ids)
          [mix] mixed = MatMul(x, mix)
          normal = LayerNormalization(mixed, gain)
          columns = Transpose(table)
          [head] logits = MatMul(normal, columns)
        }}""",
        table=np.random.default_rng(2).normal(0, 0.1, (VOCABULARY, WIDTH)),
        mix=(WIDTH, WIDTH),
        gain=np.ones(WIDTH),
    )


def prompts(count, seed=0):
    rng = np.random.default_rng(seed)
    return [{"input_ids": rng.integers(0, VOCABULARY, (1, 64))} for _ in range(count)]
