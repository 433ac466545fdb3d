"""The Python interface. The keywords of each function are the flags of its command.

Each starts onnxruntime's process before it imports the rest, so that the two load side by side.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from qpasses.options import Options
from qpasses.runtime.client import Runtime

if TYPE_CHECKING:
    from qpasses.job import Result
    from qpasses.model.stored import ModelSource
    from qpasses.report.data import Report
    from qpasses.verifier import Verification


def optimize(model: ModelSource, **options: Any) -> Result:
    """Rewrite a model, or a folder of them, for a target, and validate the result."""
    return _rewritten("optimize", model, options)


def quantize(model: ModelSource, **options: Any) -> Result:
    """Make the fastest model that is within an error budget on the samples in `inputs`."""
    return _rewritten("quantize", model, options)


def verify(original: ModelSource, candidate: ModelSource, **options: Any) -> Verification:
    """Raise MismatchError or UnverifiedError unless the two compute the same function."""
    with _started() as runtime:
        from qpasses import verifier
        from qpasses.model.repair import repaired

        chosen = Options.of("verify", **options)
        return verifier.run(repaired(original), candidate, chosen, runtime)


def compare(reference: ModelSource, candidate: ModelSource, **options: Any) -> Verification:
    """Measure how far a model is from another, and which layers are to blame."""
    with _started() as runtime:
        from qpasses import comparer
        from qpasses.model.repair import repaired

        chosen = Options.of("compare", **options)
        return comparer.run(repaired(reference), candidate, chosen, runtime)


def inspect(model: ModelSource, target: str | None = None, **options: Any) -> Report:
    """Report the quantization scheme, bytes by type, layers left in float and saturation risk.

    With a target, raise `IllegalNodesError` if any node is illegal as the model stands. Its
    `report` lists them all, each with whether `optimize` would lower it under these options.
    """
    from qpasses import inspector

    return inspector.inspect(model, target, Options.of("inspect", **options))


def _rewritten(command: str, model: ModelSource, options: dict[str, Any]) -> Result:
    with _started() as runtime:
        from qpasses.folders.run import rewritten
        from qpasses.job import Job

        job = Job.of(Options.of(command, **options), runtime)
        with rewritten(command, model, None, job) as result:
            return result


@contextmanager
def _started() -> Iterator[Runtime]:
    with Runtime() as runtime:
        runtime.start()
        yield runtime
