"""Measure the rates from which `quantize` estimates a layer's time on onnxruntime.

    python -m tools.fit_costs avx2|vnni|arm [--threads N]

Name the kind of CPU that this is. Each rate is the median, over some usual shapes, of the least
time of a small model. It is printed beside the rate that `quantize` would plan with.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from timeit import repeat
from typing import Any

import numpy as np
import onnxruntime

from qpasses.base.options import OPTIONS, Options
from qpasses.testing import parse_model
from qpasses_rules.targets.onnxruntime.costs import RATES
from tools.tables import table

_MATMULS = (128, 384, 1536), (128, 1536, 384), (256, 768, 768)
_IMAGES = (64, 56), (256, 28), (512, 14)
_REPEATS, _CHAIN = 20, 8
_WIDTH, _LAYERS = 1024, 128
"""Of a decoder whose weights are too large for a cache."""
_SCALARS = "float s = {0.03}, uint8 z = {128}, int8 wz = {0}"
_INTEGER = "com.microsoft.MatMulIntegerToFloat"
_BLOCK = 128


@dataclass(frozen=True)
class Timer:
    threads: int

    def nanoseconds(self, x: Any, constants: str, nodes: str, result: str = "float") -> float:
        declared = f"{'uint8' if x.dtype == np.uint8 else 'float'}{list(x.shape)}"
        text = f"g ({declared} x) => ({result}[] y) <{constants}, {_SCALARS}> {{ {nodes} }}"
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = self.threads, 4
        session = onnxruntime.InferenceSession(parse_model(text, 17).SerializeToString(), settings)
        return 1e9 * min(repeat(lambda: session.run(None, {"x": x}), repeat=_REPEATS, number=1))

    def one_more(self, x: Any, constants: str, step: str, result: str = "float") -> float:
        """Time a step apart from what the ends of a model cost, such as a change of layout."""
        long, short = (
            self.nanoseconds(x, constants, _chain(step, count), result) for count in (_CHAIN + 1, 1)
        )
        return (long - short) / _CHAIN

    def token(self, constants: str, step: str) -> float:
        """Time one row through many layers, for each of their weights."""
        each = ", ".join(constants.replace("#", str(k)) for k in range(_LAYERS))
        nodes = _chain(step.replace("#", "{k}"), _LAYERS)
        return self.nanoseconds(np.ones((1, _WIDTH), np.float32), each, nodes) / _LAYERS / _WIDTH**2


def _chain(step: str, count: int) -> str:
    """Repeat a step from `{x}` to `{y}`; `{k}` is its number."""
    names = ["x", *(f"t{k}" for k in range(1, count)), "y"]
    return " ".join(step.format(x=names[k], y=names[k + 1], k=k) for k in range(count))


def _in_blocks(depth: int, columns: int, level: int = 4) -> tuple[str, str]:
    """Give the constants and the step of a layer with 4-bit weights. `#` is for its number."""
    shape = f"{columns},{depth // _BLOCK}"
    stated = (
        f"K = {depth}, N = {columns}, bits = 4, block_size = {_BLOCK}, accuracy_level = {level}"
    )
    return (
        f"uint8[{shape},{_BLOCK // 2}] w# = {{...}}, float[{shape}] scales# = {{...}}",
        f"{{y}} = com.microsoft.MatMulNBits<{stated}>({{x}}, w#, scales#)",
    )


def measurements(timer: Timer) -> Iterator[tuple[str, float]]:
    nanoseconds, one_more = timer.nanoseconds, timer.one_more
    for rows, depth, columns in _MATMULS:
        x, count = np.ones((rows, depth), np.float32), rows * depth * columns
        floats, codes = (f"{kind}[{depth},{columns}] w = {{...}}" for kind in ("float", "int8"))
        yield "float_product", nanoseconds(x, floats, "y = MatMul(x, w)") / count
        codes += f", float[{columns}] scales = {{...}}"
        product = f"y = {_INTEGER}(x, w, s, scales, z)"
        yield "int8_product", nanoseconds(x.astype(np.uint8), codes, product) / count
        blocks, step = (text.replace("#", "") for text in _in_blocks(depth, columns))
        yield "block_product", nanoseconds(x, blocks, _chain(step, 1)) / count
        yield "element", one_more(x, f"float[{depth}] f = {{...}}", "{y} = Mul({x}, f)") / x.size
    for channels, side in _IMAGES:
        x, stated = np.ones((1, channels, side, side), np.float32), f"group = {channels}"
        stated += ", pads = [1, 1, 1, 1]"
        floats, codes = (f"{kind}[{channels},1,3,3] w = {{...}}" for kind in ("float", "int8"))
        in_float = one_more(x, floats, f"{{y}} = Conv<{stated}>({{x}}, w)")
        yield "float_depthwise", in_float / (9 * x.size)
        layer = f"QLinearConv<{stated}>(%s, s, z, w, s, wz, s, z)"
        in_codes = one_more(x.astype(np.uint8), codes, "{y} = " + layer % "{x}", "uint8")
        yield "int8_depthwise", in_codes / (9 * x.size)
        mixed = (
            f"q{{k}} = QuantizeLinear({{x}}, s, z) c{{k}} = {layer % 'q{k}'} "
            f"d{{k}} = DequantizeLinear(c{{k}}, s, z) m{{k}} = Mul(d{{k}}, d{{k}}) "
            f"{{y}} = Conv<{stated}>(m{{k}}, v)"
        )
        both = one_more(x, f"{codes}, {floats.replace(' w ', ' v ')}", mixed)
        yield "conversion", (both - in_float - in_codes) / (2 * x.size)
    codes = f"int8[{_WIDTH},{_WIDTH}] w# = {{...}}, float[{_WIDTH}] scales# = {{...}}"
    step = f"q# = QuantizeLinear({{x}}, s, z) {{y}} = {_INTEGER}(q#, w#, s, scales#, z)"
    yield "weight_byte", (byte := timer.token(codes, step))
    yield "block", timer.token(*_in_blocks(_WIDTH, _WIDTH)) * _BLOCK - byte * (_BLOCK / 2 + 4)
    yield "node", one_more(np.ones(4, np.float32), "float[4] f = {...}", "{y} = Mul({x}, f)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cpu", choices=OPTIONS["cpu"].choices)
    parser.add_argument("--threads", type=int, default=1)
    options = Options(**vars(parser.parse_args()))
    found = list(measurements(Timer(options.threads or 1)))
    rows = (
        (name, f"{median(value for key, value in found if key == name):.3g}", f"{in_use:.3g}")
        for name, in_use in vars(RATES.under(options)).items()
    )
    print(table(["nanoseconds", "measured", "in use"], rows))


if __name__ == "__main__":
    main()
