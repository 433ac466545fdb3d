"""What parent and child say to each other. Both import this before anything heavy."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

Sample: TypeAlias = Mapping[str, Any]
"""Values by name: arrays, or lists of them for sequences."""

SECONDS = "seconds"
MEMORY_CAP = 1 << 30
NO_SESSION = -1
"""To close this one is to ask the child to give back the memory that it has freed."""


class Cause(Enum):
    UNSUPPORTED = auto()
    """The runtime lacks an operator, a kernel or the opset."""
    MISTYPED = auto()
    """The model's own types or shapes contradict each other."""
    INVALID = auto()
    """It refuses the model for another reason."""
    INPUTS = auto()
    """It loads the model, but cannot run it on these inputs."""
    ABORT = auto()
    LIMIT = auto()
    """It would take more time or memory than it was allowed."""


class RunFailure(Exception):
    """The runtime refused the model or its inputs, or aborted."""

    def __init__(self, message: str, cause: Cause = Cause.INVALID) -> None:
        super().__init__(message)
        self.cause = cause

    def __reduce__(self) -> tuple[Any, ...]:
        return RunFailure, (str(self), self.cause)


class Load(NamedTuple):
    model: bytes
    folder: str
    """Where external data is found."""
    optimize: bool = False
    pack: bool = False
    """Lay weights out for their kernels, even with the optimizer off."""
    serial: bool = False
    """Use one thread."""
    seconds: float | None = None
    """How long one run may take."""
    capped: bool = False
    """Its tensors may take `MEMORY_CAP` bytes. Such models run one at a time."""
    deployed: bool = False
    """Load it with the runtime's optimizer and allocators as a user gets them."""
    timed: bool = False
    """Load it with the runtime's defaults, and answer each sample with `SECONDS` alone."""


class Packed(NamedTuple):
    """A tensor of a type that numpy lacks, in ONNX's raw layout."""

    element_type: int
    shape: tuple[int, ...]
    data: bytes
