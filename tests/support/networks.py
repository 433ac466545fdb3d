"""Small quantized networks that are deep enough for one flipped code to grow."""

import numpy as np
import onnx

from qpasses.testing import parse_model

WIDTH = 48


def with_arrays(model, **arrays):
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()
    )
    return model


def encoder(layers=3):
    """Token and position tables, then masked attention and a Q/DQ layer, several times over."""
    rng = np.random.default_rng(0)
    arrays = {
        "words": rng.integers(-127, 128, (2000, WIDTH), np.int8),
        "places": rng.normal(0, 0.3, (100, WIDTH)).astype(np.float32),
    }
    body = ""
    for n in range(layers):
        arrays |= {
            f"w{n}": rng.integers(-127, 128, (WIDTH, WIDTH), np.int8),
            f"ws{n}": np.float32(0.002 + 0.0001 * n),
            f"b{n}": rng.normal(0, 0.3, WIDTH).astype(np.float32),
            f"s{n}": np.float32(0.031 + 0.001 * n),
            f"z{n}": np.uint8(120 + n),
        }
        body += f"""
          keys{n} = Transpose<perm = [0, 2, 1]>(x{n})
          scores{n} = MatMul(x{n}, keys{n})
          soft{n} = Mul(scores{n}, temper)
          masked{n} = Add(soft{n}, bias)
          weights{n} = Softmax<axis = -1>(masked{n})
          mixed{n} = MatMul(weights{n}, x{n})
          codes{n} = QuantizeLinear(mixed{n}, s{n}, z{n})
          real{n} = DequantizeLinear(codes{n}, s{n}, z{n})
          wide{n} = DequantizeLinear(w{n}, ws{n})
          product{n} = MatMul(real{n}, wide{n})
          shifted{n} = Add(product{n}, b{n})
          active{n} = Relu(shifted{n})
          x{n + 1} = Sub(x{n}, active{n})"""
    text = f"""g (int64[batch, seq] ids, int64[batch, seq] attention_mask)
        => (float[batch, seq, {WIDTH}] x{layers})
      <float step = {{0.01}}, float temper = {{0.03}}, float one = {{1}}, float low = {{-10000}},
       int64[1] zero = {{0}}, int64[1] second = {{1}}> {{
      table = DequantizeLinear(words, step)
      tokens = Gather(table, ids)
      length = Shape<start = 1>(ids)
      positions = Slice(places, zero, length)
      x0 = Add(tokens, positions)
      rows = Unsqueeze(attention_mask, second)
      seen = Cast<to = 1>(rows)
      hidden = Sub(one, seen)
      bias = Mul(hidden, low)
      {body}
    }}"""
    return with_arrays(parse_model(text), **arrays)


def perceptron(layers=10, fused=False, signed=False):
    """Q/DQ layers on a 128 by 96 input; `fused` gives QLinearMatMul, with other names."""
    rng, arrays = np.random.default_rng(0), {}
    zero = np.int8(0) if signed else np.uint8(128)
    name = "k" if fused else "q"
    body = f"{name}0 = QuantizeLinear(x, s0, z)"
    for n in range(layers):
        arrays |= {
            f"w{n}": rng.integers(-127, 128, (96, 96), np.int8),
            f"s{n + 1}": np.float32(0.03 + 0.0007 * n),
        }
        parameters = f"s{n}, z, w{n}, ws, wz, s{n + 1}, z"
        body += (
            f"\n k{n + 1} = QLinearMatMul(k{n}, {parameters})"
            if fused
            else f"""
              a{n} = DequantizeLinear(q{n}, s{n}, z)
              b{n} = DequantizeLinear(w{n}, ws, wz)
              c{n} = MatMul(a{n}, b{n})
              q{n + 1} = QuantizeLinear(c{n}, s{n + 1}, z)"""
        )
    text = f"""g (float[128, 96] x) => (float[128, 96] y)
      <float s0 = {{0.01}}, float ws = {{0.0015}}, int8 wz = {{0}}> {{
      {body}
      y = DequantizeLinear({name}{layers}, s{layers}, z)
    }}"""
    return with_arrays(parse_model(text), z=zero, **arrays)


def changed(model, name, change):
    """A copy with one initializer passed through a function."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    tensor = next(one for one in copy.graph.initializer if one.name == name)
    array = onnx.numpy_helper.to_array(tensor).copy()
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(change(array), array.dtype), name))
    return copy
