"""Small models whose weights are large enough to stay on disk."""

import numpy as np
import onnx

from qpasses.testing import parse_model

WIDTH = 48


def weight(seed, name="w"):
    array = np.random.default_rng(seed).normal(size=(WIDTH, WIDTH)).astype(np.float32)
    return onnx.numpy_helper.from_array(array, name)


def with_weights(seed=0):
    model = parse_model(
        f"""g (float[2, {WIDTH}] x) => (float[2, {WIDTH}] y) {{
          same = Identity(x)
          a = MatMul(same, w)
          b = Relu(a)
          y = MatMul(b, v)
        }}""",
        21,
    )
    model.graph.initializer.extend([weight(seed), weight(seed + 100, "v")])
    return model


def save(path, seed=0, data=None):
    """`data` names the external data file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(with_weights(seed), path, save_as_external_data=bool(data), location=data)
    return path


def holds(path, seed):
    """Whether onnx's own loader finds the weights of this seed."""
    found = {tensor.raw_data for tensor in onnx.load(path).graph.initializer}
    return found == {tensor.raw_data for tensor in with_weights(seed).graph.initializer}


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}
