"""`quantize`: write the fastest model that is within the budget."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from qpasses.base.options import StrPath
from qpasses.commands.application import Application
from qpasses.commands.job import Job, Result
from qpasses.model.staging import Staging
from qpasses.model.stored import ModelSource, StoredModel
from qpasses.samples.resolve import fed_by


@contextmanager
def quantized(source: ModelSource, output: StrPath | None, job: Job) -> Iterator[Result]:
    """Give the validated result. It moves to `output` only if the block ends without an error."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    with Application(job, lambda _: nullcontext()) as application:
        graph = application.add(Path(path.name if path else "model"), source, job.options)
        # Find out before the work whether OUT can be written.
        Staging(output, graph.original, job.options.external_data, job.reserved).discard()
        original = nullcontext(path) if path else _as_file(graph.original)
        together = application.plan(original, lambda: _as_file(graph.outcome.model))
        with graph.written(output) as result:
            result.report |= together
            if not job.options.evaluate and (others := fed_by(job.options.inputs, graph.original)):
                result.report.setdefault("remarks", []).append(
                    f"Its outputs feed {' and '.join(others)}, where the error was not measured; "
                    "quantize their folder to judge them together."
                )
            yield result


@contextmanager
def _as_file(model: StoredModel) -> Iterator[Path]:
    staging = Staging(None, model)
    try:
        staging.write(model)
        yield staging.path
    finally:
        staging.discard()
