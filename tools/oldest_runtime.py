"""Check that the `onnxruntime` target's results run on an old onnxruntime where their originals do.

    python -m venv old && old/bin/pip install onnxruntime==1.20.1
    python -m tools.oldest_runtime old/bin/python [MODEL.onnx ...]

It tries every rule's cases, and the models named. A model's inputs are the .npz beside it.
"""

import argparse
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from qpasses import QpassesError
from qpasses.base.options import Options
from qpasses.commands.optimize import optimize_on
from qpasses.runtime.client import Runtime
from qpasses.testing import load_cases

_TRY_EACH = """
import sys, numpy, onnxruntime
onnxruntime.set_default_logger_severity(4)
for line in sys.stdin:
    model, _, inputs = line.rstrip("\\n").partition("\\t")
    try:
        session = onnxruntime.InferenceSession(model)
        inputs and session.run(None, dict(numpy.load(inputs)))
        print(flush=True)
    except Exception as error:
        print(" ".join(str(error).split()), flush=True)
"""


class OldRuntime:
    def __init__(self, python: str) -> None:
        self._command = [python, "-c", _TRY_EACH]
        self._child: subprocess.Popen[str] | None = None

    def failure(self, model: Path, inputs: Path | None) -> str:
        """Tell why the model does not load or run there; blank if it does."""
        if self._child is None:
            pipe = subprocess.PIPE
            self._child = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, text=True)
        assert self._child.stdin and self._child.stdout
        print(model, inputs or "", sep="\t", file=self._child.stdin, flush=True)
        if not (reply := self._child.stdout.readline()):
            self._child = None
        return reply.strip() if reply else "it aborts"


def originals(models: list[Path], folder: Path) -> Iterator[tuple[str, Path, Path | None]]:
    for model in models:
        yield model.name, model, model.with_suffix(".npz")
    for case in load_cases(Path(__file__).parents[1] / "tests/cases"):
        onnx.save(case.model(), folder / "case.onnx")
        yield str(case), folder / "case.onnx", None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has the old onnxruntime")
    parser.add_argument("models", nargs="*", type=Path)
    arguments = parser.parse_args()
    old, tried, broken = OldRuntime(arguments.python), 0, 0
    with TemporaryDirectory() as folder, Runtime() as runtime:
        result = Path(folder, "result.onnx")
        for name, model, inputs in originals(arguments.models, Path(folder)):
            if not old.failure(model, inputs):
                with suppress(QpassesError):
                    options = Options(target="onnxruntime", verify=False)
                    optimize_on(runtime, model, options).save(result)
                    tried += 1
                    if failure := old.failure(result, inputs):
                        broken += 1
                        print(f"{name}: {failure}")
    print(f"{tried - broken} of {tried} results run where their originals do")
    return int(bool(broken))


if __name__ == "__main__":
    sys.exit(main())
