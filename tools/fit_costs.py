"""Measure the rates from which `quantize` estimates a layer's time on onnxruntime.

    python -m tools.fit_costs

Each rate is the median, over some usual shapes, of the least time of a one-layer model on one
thread. The result is printed beside the rates in targets/onnxruntime/costs.py.
"""

import time
from collections.abc import Iterator
from dataclasses import asdict
from statistics import median
from typing import Any

import numpy as np
import onnxruntime

from qpasses.testing import parse_model
from qpasses_rules.targets.onnxruntime.costs import RATES
from tools.tables import table

_MATMULS = (128, 384, 1536), (128, 1536, 384), (256, 768, 768)
_IMAGES = (64, 56), (256, 28), (512, 14)
_REPEATS, _CHAIN = 20, 8
_SCALARS = "float s = {0.03}, uint8 z = {128}, int8 wz = {0}"
_INTEGER = "com.microsoft.MatMulIntegerToFloat(x, w, s, scales, z)"


def nanoseconds(x: Any, constants: str, nodes: str, result: str = "float") -> float:
    declared = f"{'uint8' if x.dtype == np.uint8 else 'float'}{list(x.shape)}"
    text = f"g ({declared} x) => ({result}[] y) <{constants}, {_SCALARS}> {{ {nodes} }}"
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(parse_model(text, 17).SerializeToString(), settings)
    times = []
    for _ in range(_REPEATS):
        started = time.process_time_ns()
        session.run(None, {"x": x})
        times.append(time.process_time_ns() - started)
    return min(times)


def _chain(step: str, count: int) -> str:
    """Repeat a step from `{x}` to `{y}`; `{k}` is its number."""
    names = ["x", *(f"t{k}" for k in range(1, count)), "y"]
    return " ".join(step.format(x=names[k], y=names[k + 1], k=k) for k in range(count))


def _one_more(x: Any, constants: str, step: str, result: str = "float") -> float:
    """Time a step apart from what the ends of a model cost, such as a change of layout."""
    long, short = (nanoseconds(x, constants, _chain(step, n), result) for n in (_CHAIN + 1, 1))
    return (long - short) / _CHAIN


def _in_blocks(x: Any, columns: int, bits: int) -> float:
    shape = f"{columns},{x.shape[1] // 64}"
    blocks = f"uint8[{shape},{8 * bits}] w = {{...}}, float[{shape}] scales = {{...}}"
    stated = f"K = {x.shape[1]}, N = {columns}, bits = {bits}, block_size = 64, accuracy_level = 4"
    return nanoseconds(x, blocks, f"y = com.microsoft.MatMulNBits<{stated}>(x, w, scales)")


def measurements() -> Iterator[tuple[str, float]]:
    for rows, depth, columns in _MATMULS:
        x, count = np.ones((rows, depth), np.float32), rows * depth * columns
        floats, codes = (f"{kind}[{depth},{columns}] w = {{...}}" for kind in ("float", "int8"))
        yield "float_product", nanoseconds(x, floats, "y = MatMul(x, w)") / count
        codes += f", float[{columns}] scales = {{...}}"
        yield "int8_product", nanoseconds(x.astype(np.uint8), codes, f"y = {_INTEGER}") / count
        yield "block_product", _in_blocks(x, columns, 8) / count
        yield "element", _one_more(x, f"float[{depth}] f = {{...}}", "{y} = Mul({x}, f)") / x.size
    for channels, side in _IMAGES:
        x, stated = np.ones((1, channels, side, side), np.float32), f"group = {channels}"
        stated += ", pads = [1, 1, 1, 1]"
        floats, codes = (f"{kind}[{channels},1,3,3] w = {{...}}" for kind in ("float", "int8"))
        in_float = _one_more(x, floats, f"{{y}} = Conv<{stated}>({{x}}, w)")
        yield "float_depthwise", in_float / (9 * x.size)
        layer = f"QLinearConv<{stated}>(%s, s, z, w, s, wz, s, z)"
        in_codes = _one_more(x.astype(np.uint8), codes, "{y} = " + layer % "{x}", "uint8")
        yield "int8_depthwise", in_codes / (9 * x.size)
        mixed = (
            f"q{{k}} = QuantizeLinear({{x}}, s, z) c{{k}} = {layer % 'q{k}'} "
            f"d{{k}} = DequantizeLinear(c{{k}}, s, z) m{{k}} = Mul(d{{k}}, d{{k}}) "
            f"{{y}} = Conv<{stated}>(m{{k}}, v)"
        )
        both = _one_more(x, f"{codes}, {floats.replace(' w ', ' v ')}", mixed)
        yield "conversion", (both - in_float - in_codes) / (2 * x.size)
    depth, columns = 1024, 1 << 17  # Too large for a cache.
    weight = f"int8[{depth},{columns}] w = {{...}}, float[{columns}] scales = {{...}}"
    token = np.ones((1, depth), np.uint8)
    yield "weight_byte", (byte := nanoseconds(token, weight, f"y = {_INTEGER}") / (depth * columns))
    count = depth * columns // 64
    yield "block", _in_blocks(token.astype(np.float32), columns, 4) / count - byte * (64 / 2 + 4)
    yield "node", _one_more(np.ones(4, np.float32), "float[4] f = {...}", "{y} = Mul({x}, f)")


def main() -> None:
    found = list(measurements())
    rows = (
        (name, f"{median(value for key, value in found if key == name):.3g}", f"{in_use:.3g}")
        for name, in_use in asdict(RATES.vnni).items()
    )
    print(table(["nanoseconds", "measured", "in use"], rows))


if __name__ == "__main__":
    main()
