"""How much faster `--target onnxruntime` makes a decoder's prompt and its tokens.

Each model and its result are loaded with onnxruntime's default options and take turns. A figure is
the least time of a step. `tools.build_corpus` exports the models.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import qpasses
from qpasses.commands.decoding import Decoder
from qpasses.model.stored import read
from qpasses.runtime.program import Program
from qpasses.samples.declared import declared_inputs
from tools.bench_models import ORIGINAL, OURS, Feeds, load, take_turns
from tools.tables import table

_LAST_TOKEN = "--last-token"
_LOWEST_WORDS = 100


def decoder_of(path: Path, frames: int) -> Decoder:
    """Make up a token, and an encoder's output of this length if the model reads one."""
    stored, rng = read(path), np.random.default_rng(0)
    program = Program.of(stored.proto, stored.folder)
    sample: Feeds = {"input_ids": rng.integers(0, _LOWEST_WORDS, (1, _LOWEST_WORDS))}
    if encoded := declared_inputs(program).get("encoder_hidden_states"):
        width = int((encoded.shape or (0,))[-1])
        sample[encoded.name] = rng.standard_normal((1, frames, width), np.float32)
    if (decoder := Decoder.of(program, sample)) is None:
        raise SystemExit(f"{path} is not a decoder with a key-value cache")
    return decoder


def variants(path: Path, arguments: argparse.Namespace, scratch: Path) -> dict[str, Path]:
    found = {ORIGINAL: path}
    if path in arguments.models:
        for name in OURS, *([_LAST_TOKEN] if arguments.last_token else []):
            found[name] = scratch / f"{len(found)}.onnx"
            options = {"verify": False, "last_token": name == _LAST_TOKEN}
            qpasses.optimize(path, target="onnxruntime", **options).save(found[name])
    return found


def milliseconds(
    paths: Mapping[str, Path], arguments: argparse.Namespace
) -> Iterator[dict[str, float]]:
    """Time each variant on the prompt, and then on a token after each length of cache."""
    decoder = decoder_of(paths[ORIGINAL], arguments.frames)
    sessions = {name: load(path, arguments.threads) for name, path in paths.items()}
    for new, cached in (arguments.prompt, 0), *((1, length) for length in arguments.cached):
        seconds = take_turns(sessions, dict(decoder.step(new, cached)), arguments.seconds)
        yield {name: 1e3 * min(times) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--beside", nargs="+", type=Path, default=[], help="time these as they are")
    parser.add_argument("--last-token", action="store_true", help="time that result too")
    parser.add_argument("--prompt", type=int, default=256, help="its length")
    parser.add_argument("--cached", nargs="+", type=int, default=[256, 1000])
    parser.add_argument("--frames", type=int, default=1500, help="of an encoder's output")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=3.0, help="to spend on each step")
    arguments = parser.parse_args()
    rows, speedups = [], []
    for path in *arguments.models, *arguments.beside:
        with tempfile.TemporaryDirectory() as scratch:
            steps = list(milliseconds(variants(path, arguments, Path(scratch)), arguments))
        label = Path(*path.parts[-2:])
        for name in steps[0]:
            rows.append([label, name, *(f"{step[name]:.1f}" for step in steps)])
        if OURS in steps[0]:
            speedups.append([step[ORIGINAL] / step[OURS] for step in steps])
    means = [f"{geometric_mean(column):.2f}x" for column in zip(*speedups, strict=True)]
    tokens = [f"token after {length} (ms)" for length in arguments.cached]
    header = ["model", "form", f"prompt of {arguments.prompt} (ms)", *tokens]
    print(table(header, [*rows, ["geometric mean", OURS, *means]]))


if __name__ == "__main__":
    main()
