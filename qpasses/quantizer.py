"""`quantize`: the fastest model within an error budget."""

from collections.abc import Iterator
from contextlib import contextmanager

from qpasses.job import Job, Result
from qpasses.model.stored import ModelSource
from qpasses.options import StrPath


@contextmanager
def quantized(source: ModelSource, output: StrPath | None, job: Job) -> Iterator[Result]:
    raise NotImplementedError
