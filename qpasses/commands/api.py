"""The Python interface. The keywords of each function are the flags of its command.

Each imports what it needs when it is called, so that `import qpasses` does not wait for onnx.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from qpasses.base.imports import importing
from qpasses.base.options import Options, StrPath
from qpasses.runtime.client import Runtime
from qpasses.runtime.installed import onnxruntime_version

if TYPE_CHECKING:
    from qpasses.commands.job import Result
    from qpasses.commands.verify import Verification
    from qpasses.model.stored import ModelSource
    from qpasses.report.data import Report


def optimize(model: ModelSource, **options: Any) -> Result:
    """Rewrite a model, or a folder of them, for a target, and validate the result."""
    return _rewritten("optimize", model, options)


def quantize(model: ModelSource, **options: Any) -> Result:
    """Make the fastest model that is within an error budget on the samples in `inputs`."""
    return _rewritten("quantize", model, options)


def verify(original: ModelSource, candidate: ModelSource, **options: Any) -> Verification:
    """Raise MismatchError or UnverifiedError unless the two compute the same function."""
    with started() as runtime:
        from qpasses.commands.verify import verified

        return verified(original, candidate, _options("verify", original, options), runtime)


def compare(reference: ModelSource, candidate: ModelSource, **options: Any) -> Verification:
    """Measure how far a model is from another, or a folder, and which layers are to blame."""
    with started() as runtime:
        from qpasses.commands.compare_all import compared_all

        return compared_all(reference, candidate, Options.of("compare", **options), runtime)


def inspect(model: ModelSource, target: str | None = None, **options: Any) -> Report:
    """Report the quantization scheme, bytes by type, layers left in float and saturation risk.

    With a target, raise `IllegalNodesError` if any node is illegal as the model stands. Its
    `report` lists them all, each with whether `optimize` would lower it under these options.
    """
    with importing():
        from qpasses.commands.inspect import inspected

    if target:
        onnxruntime_version()
    return inspected(model, target, _options("inspect", model, options))


def record(samples: StrPath) -> AbstractContextManager[None]:
    """Keep in the folder `samples` a share of what the block feeds to each onnxruntime session."""
    from qpasses.commands.record import recording

    return recording(samples)


def _options(command: str, model: ModelSource, keywords: dict[str, Any]) -> Options:
    from qpasses.samples.resolve import resolved

    return resolved(Options.of(command, **keywords), model)


def _rewritten(command: str, model: ModelSource, options: dict[str, Any]) -> Result:
    with started() as runtime:
        from qpasses.commands.folders import rewritten
        from qpasses.commands.job import Job

        with importing():
            job = Job.of(Options.of(command, **options), runtime)
        with rewritten(command, model, None, job) as result:
            return result


@contextmanager
def started() -> Iterator[Runtime]:
    """Start onnxruntime's process, and import the framework while that loads."""
    onnxruntime_version()
    with Runtime() as runtime:
        runtime.start()
        with importing():
            import_module("qpasses.commands.job")
        yield runtime
