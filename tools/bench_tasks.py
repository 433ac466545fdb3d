"""Measure quantizers by what an application's user sees: its answers, its speed and its size.

    pip install -e ".[corpus]"
    python -m tools.bench_tasks [TASK ...] [--recipe NAME]

The application is recorded on one half of its data, and each recipe gets those same samples. On
the other half, its answers are compared with the float models', and its sessions are timed on one
thread. What has been built is kept under the corpus's applications/; delete a folder to redo it.
"""

import argparse
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")  # The second silences NNCF's.

import numpy as np
import onnx
import onnxruntime

import qpasses
from qpasses.samples.recording import read_recording
from tools.building import quantizers
from tools.building.inputs import Samples
from tools.corpus import DEFAULT_FOLDER
from tools.tables import table
from tools.tasks import pages, speech, text
from tools.tasks.task import Task

TASKS = {
    "search": text.SEARCH,
    "detection": pages.DETECTION,
    "ocr": pages.OCR,
    "speech": speech.SPEECH,
    "translation": text.TRANSLATION,
    "stream": speech.STREAM,
}
_RIVALS_OPSET = 13
"""Scales for each channel need it."""


def ours(source: Path, samples: Path, folder: Path) -> None:
    qpasses.quantize(source, inputs=samples, threads=1).save(folder)


def each_graph(
    convert: Callable[[Path, Path, Samples], None], source: Path, samples: Path, folder: Path
) -> None:
    shutil.copytree(source, folder, dirs_exist_ok=True)
    for session in read_recording(samples):
        path = folder / session.name
        model = onnx.load(path)
        if max(one.version for one in model.opset_import if not one.domain) < _RIVALS_OPSET:
            onnx.save(onnx.version_converter.convert_version(model, _RIVALS_OPSET), path)
        calls = [steps[-1] for steps in session.samples.values()]
        convert(path, path, [{name: np.asarray(call[name]) for name in call} for call in calls])


def by_nncf(source: Path, path: Path, samples: Samples) -> None:
    import nncf

    model = onnx.load(source)
    is_transformer = "last_hidden_state" in str(model.graph.output) or "input_ids" in samples[0]
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    data = nncf.Dataset(samples)
    onnx.save(nncf.quantize(model, data, subset_size=len(samples), model_type=kind), path)


RECIPES: dict[str, Callable[[Path, Path, Path], None]] = {
    "qpasses": ours,
    "onnxruntime-dynamic": partial(each_graph, quantizers.dynamic),
    "onnxruntime-static": partial(each_graph, quantizers.per_channel),
    "nncf": partial(each_graph, by_nncf),
}


def built(folder: Path, build: Callable[[Path], object]) -> Path:
    """Build a folder unless it is there. One that fails is not left behind."""
    if not folder.exists():
        folder.mkdir(parents=True)
        try:
            build(folder)
        except BaseException:
            shutil.rmtree(folder)
            raise
    return folder


def timed(task: Task, folder: Path, items: Sequence[Any]) -> tuple[list[Any], float]:
    """Give the answers, and the processor's seconds within the sessions' runs."""
    run, seconds = onnxruntime.InferenceSession.run, []

    def timed_run(*arguments: Any) -> Any:
        start, outputs = time.thread_time(), run(*arguments)
        seconds.append(time.thread_time() - start)
        return outputs

    with patch.object(onnxruntime.InferenceSession, "run", timed_run):
        return task.run(folder, items), sum(seconds)


def rows(name: str, recipes: Sequence[str], home: Path, rounds: int) -> Iterator[list[str]]:
    task = TASKS[name]
    source = built(home / "float", task.fetch)
    data = built(home / "data", lambda folder: np.savez(folder / "items.npz", *task.data()))
    items = list(np.load(data / "items.npz").values())
    seen, unseen = items[: len(items) // 2], items[len(items) // 2 :]

    def record(folder: Path) -> None:
        with qpasses.record(folder):
            task.run(source, seen)

    samples = built(home / "samples", record)
    folders, label = {"float": source}, f"{name} ({task.measure})"
    for recipe in recipes:
        try:
            folder = built(home / recipe, partial(RECIPES[recipe], source, samples))
            task.run(folder, unseen[:1])
            folders[recipe] = folder
        except Exception as error:
            logging.error("%s on %s: %s", recipe, name, error)
            yield [label, recipe, "fails", "", ""]
    runs = [{k: timed(task, path, unseen) for k, path in folders.items()} for _ in range(rounds)]
    seconds = {recipe: min(run[recipe][1] for run in runs) for recipe in folders}
    for recipe, folder in list(folders.items())[1:]:
        agreement = task.agreement(runs[0]["float"][0], runs[0][recipe][0])
        share, speed = _bytes(folder) / _bytes(source), seconds["float"] / seconds[recipe]
        yield [label, recipe, f"{agreement:.1%}", f"{speed:.2f}x", f"{share:.0%}"]


def _bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.onnx*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--recipe", action="append", choices=RECIPES, help="repeatable")
    parser.add_argument("--corpus", type=Path, default=DEFAULT_FOLDER, metavar="DIR")
    parser.add_argument("--rounds", type=int, default=3, help="of timing; the best counts")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(TASKS):
        parser.error(f"there is no task {min(unknown)}")
    results: list[list[str]] = []
    for name in arguments.names or TASKS:
        home = arguments.corpus / "applications" / name
        results += rows(name, arguments.recipe or [*RECIPES], home, arguments.rounds)
    print(table(["task", "recipe", "agrees with float", "speed", "bytes"], results))


if __name__ == "__main__":
    main()
