"""The Python interface. The keywords of each function are the flags of its command.

Each starts onnxruntime's process before it imports the rest, so that the two load side by side.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from qpasses.options import Options
from qpasses.runtime.client import Runtime

if TYPE_CHECKING:
    from qpasses.job import Result
    from qpasses.model.stored import ModelSource
    from qpasses.report.data import Report
    from qpasses.verifier import Verification


def optimize(model: ModelSource, **options: Any) -> Result:
    """Rewrite a model for a target, and validate the result."""
    with Runtime() as runtime:
        runtime.start()
        from qpasses import optimizer

        return optimizer.run(model, None, Options.of("optimize", **options), runtime)


def quantize(model: ModelSource, **options: Any) -> Result:
    """Make the fastest model that is within an error budget on the samples in `inputs`."""
    with Runtime() as runtime:
        runtime.start()
        from qpasses.job import Job
        from qpasses.quantizer import quantized

        with quantized(model, None, Job.of(Options.of("quantize", **options), runtime)) as result:
            return result


def verify(original: ModelSource, candidate: ModelSource, **options: Any) -> Verification:
    """Raise MismatchError or UnverifiedError unless the two compute the same function."""
    with Runtime() as runtime:
        runtime.start()
        from qpasses import verifier

        return verifier.run(original, candidate, Options.of("verify", **options), runtime)


def compare(reference: ModelSource, candidate: ModelSource, **options: Any) -> Verification:
    """Measure how far a model is from another, and which layers are to blame."""
    with Runtime() as runtime:
        runtime.start()
        from qpasses import comparer

        return comparer.run(reference, candidate, Options.of("compare", **options), runtime)


def inspect(model: ModelSource, target: str | None = None, **options: Any) -> Report:
    """Report the quantization scheme, bytes by type, layers left in float and saturation risk.

    With a target, raise `IllegalNodesError` if any node is illegal as the model stands. Its
    `report` lists them all, each with whether `optimize` would lower it under these options.
    """
    from qpasses import inspector

    return inspector.inspect(model, target, Options.of("inspect", **options))
