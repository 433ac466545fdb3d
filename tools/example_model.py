"""Write a small residual network, quantized by onnxruntime's own quantizer. No download."""

import argparse
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

CHANNELS, BLOCKS, SIDE, CLASSES = 64, 4, 32, 10

_BLOCK = """
  a{n} = Conv<pads = [1, 1, 1, 1]>(x{n}, first{n}, bias{n})
  b{n} = Relu(a{n})
  c{n} = Conv<pads = [1, 1, 1, 1]>(b{n}, second{n})
  d{n} = Add(c{n}, x{n})
  x{following} = Relu(d{n})"""

_NETWORK = """
<ir_version: 8, opset_import: ["": 17]>
example (float[batch, 3, {side}, {side}] image) => (float[batch, {classes}] scores) {{
  x0 = Conv<pads = [1, 1, 1, 1]>(image, stem)
  {blocks}
  pooled = GlobalAveragePool(x{last})
  features = Flatten(pooled)
  scores = MatMul(features, head)
}}"""


def float_model(rng: np.random.Generator) -> onnx.ModelProto:
    blocks = "".join(_BLOCK.format(n=n, following=n + 1) for n in range(BLOCKS))
    text = _NETWORK.format(side=SIDE, classes=CLASSES, blocks=blocks, last=BLOCKS)
    shapes: dict[str, tuple[int, ...]] = {"stem": (CHANNELS, 3, 3, 3), "head": (CHANNELS, CLASSES)}
    for n in range(BLOCKS):
        shapes[f"first{n}"] = shapes[f"second{n}"] = (CHANNELS, CHANNELS, 3, 3)
        shapes[f"bias{n}"] = (CHANNELS,)
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(rng.normal(0, 0.04, shape).astype(np.float32), name)
        for name, shape in shapes.items()
    )
    return model


class _Images:
    def __init__(self, rng: np.random.Generator) -> None:
        images = rng.normal(size=(4, 1, 3, SIDE, SIDE)).astype(np.float32)
        self._rest: Iterator[dict[str, Any]] = ({"image": image} for image in images)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._rest, None)


def write_example(path: Path) -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "float.onnx")
        onnx.save(float_model(rng), source)
        quantization.quantize_static(source, path, _Images(rng))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    logging.disable(logging.WARNING)
    write_example(parser.parse_args().output)


if __name__ == "__main__":
    main()
