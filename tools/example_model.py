"""Write a small residual network, in float or as onnxruntime's quantizer leaves it. No download."""

import argparse
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from qpasses import QpassesError
from qpasses.runtime.installed import onnxruntime_version

SAMPLES = 32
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
    """Write the network in int8."""
    onnxruntime_version()
    from onnxruntime import quantization

    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "float.onnx")
        onnx.save(float_model(rng), source)
        quantization.quantize_static(source, path, _Images(rng))


def write_samples(folder: Path) -> None:
    """Write images of coloured patches with some grain, an .npz each."""
    rng = np.random.default_rng(1)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(SAMPLES):
        patches = rng.normal(size=(1, 3, 4, 4)).repeat(SIDE // 4, 2).repeat(SIDE // 4, 3)
        image = 0.8 * patches + rng.normal(0, 0.5, patches.shape)
        np.savez(folder / f"{number:02}.npz", image=image.astype(np.float32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--float", action="store_true", help="leave it in float32")
    parser.add_argument("--samples", type=Path, metavar="DIR", help=f"write {SAMPLES} inputs there")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    try:
        if arguments.float:
            onnx.save(float_model(np.random.default_rng(0)), arguments.output)
        else:
            write_example(arguments.output)
        if arguments.samples:
            write_samples(arguments.samples)
    except (OSError, QpassesError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
