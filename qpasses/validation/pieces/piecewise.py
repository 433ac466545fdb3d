"""Set two whole programs in lockstep."""

from __future__ import annotations

from collections.abc import Sequence

from qpasses.execution import tensors
from qpasses.execution.executor import Executor
from qpasses.execution.program import Program
from qpasses.history import History
from qpasses.runtime.client import Runtime
from qpasses.runtime.messages import Sample
from qpasses.validation.pieces import lossy
from qpasses.validation.pieces.alignment import Alignment
from qpasses.validation.pieces.findings import Layer
from qpasses.validation.pieces.lockstep import Lockstep
from qpasses.validation.pieces.numbering import Numbering
from qpasses.validation.pieces.reference import Reference
from qpasses.validation.pieces.twins import Twin
from qpasses.validation.pieces.workbench import Workbench


def compare_in_pieces(
    original: Program,
    candidate: Program,
    samples: Sequence[Sample],
    history: History | None,
    runtime: Runtime,
    candidate_runtime: Runtime | None,
    layers: list[Layer],
) -> None:
    """Add the pieces that agree to `layers`; raise Mismatch or Uncheckable at any other."""
    fed = {name for sample in samples for name in sample}
    original, candidate = (one.freezing(one.defaults.keys() - fed) for one in (original, candidate))
    defaults = {name: tensors.load(one, original.folder) for name, one in original.defaults.items()}
    feeds = {name: [{**defaults, **sample}[name] for sample in samples] for name in fed}
    reference = Reference(_runner(original, candidate, history, runtime, len(samples)), feeds)
    executor = Executor(
        candidate, candidate_runtime or runtime, len(samples), candidate_runtime is not None
    )
    alignment = Alignment(reference, executor, Numbering(), {name: Twin(name) for name in fed}, {})
    Lockstep(Workbench(alignment, history, layers)).run({name: name for name in candidate.outputs})


def _runner(
    original: Program, candidate: Program, history: History | None, runtime: Runtime, count: int
) -> Executor:
    if history and (stated := lossy.swallowed(history.statements, original, candidate)):
        program = lossy.reading_operands(original, stated)
        return lossy.Restated(program, runtime, count, statements=stated)
    return Executor(original, runtime, count)
