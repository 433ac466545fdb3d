"""Time models before and after `--target onnxruntime` on onnxruntime-web, under node.

    npm install --prefix web onnxruntime-web
    python -m tools.bench_wasm --modules web/node_modules

One thread, the two models taking turns, the least of the rounds. Exits 1 if a result is slower.
"""

from __future__ import annotations

import argparse
import base64
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import qpasses
from tools import corpus
from tools.tables import table

MODELS = (
    "magika_dyn", "magika_qdq", "ocr_cls_dyn", "ocr_cls_qdq", "ocr_rec_dyn", "ocr_rec_qdq",
    "minilm_dyn", "minilm_qdq", "minilm_q4", "resnet_dyn", "resnet_qdq", "resnet_qop",
)  # fmt: skip
_NOISE = 0.95
"""A speedup below this is a slowdown."""


def milliseconds(
    paths: Sequence[Path], model: corpus.Model, modules: Path, rounds: int
) -> list[float]:
    inputs = {
        name: {
            "dtype": array.dtype.name,
            "shape": array.shape,
            "base64": base64.b64encode(array.tobytes()).decode(),
        }
        for name, array in model.inputs().items()
    }
    job = {"models": [str(path) for path in paths], "inputs": inputs, "rounds": rounds}
    # Without the flag the first rounds run on V8's baseline compiler.
    command = ["node", "--no-liftoff", str(Path(__file__).with_suffix(".cjs"))]
    environment = os.environ | {"NODE_PATH": str(modules.resolve())}
    done = subprocess.run(
        command, input=json.dumps(job), env=environment, text=True, capture_output=True, check=False
    )
    if done.returncode:
        raise SystemExit(f"{model.name}: node failed: {done.stderr[-500:]}")
    times: list[float] = json.loads(done.stdout.splitlines()[-1])
    return times


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    corpus.add_arguments(parser)
    parser.add_argument("--modules", type=Path, required=True, help="holds onnxruntime-web")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--disable", action="append", default=[], metavar="RULE")
    arguments = parser.parse_args()
    rows, speedups = [], []
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.onnx")
        for model in corpus.models(arguments.names or MODELS, arguments.corpus):
            options = {"inputs": [model.inputs_path], "disable": arguments.disable}
            qpasses.optimize(model.path, target="onnxruntime", verify=False, **options).save(result)
            paths = [model.path, result]
            before, after = milliseconds(paths, model, arguments.modules, arguments.rounds)
            speedups.append(before / after)
            rows.append([model.name, f"{before:.1f}", f"{after:.1f}", f"{before / after:.2f}x"])
    print(table(["model", "before, ms", "after, ms", "speedup"], rows))
    return int(min(speedups) < _NOISE)


if __name__ == "__main__":
    sys.exit(main())
