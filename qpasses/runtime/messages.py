"""What parent and child say to each other. Both import this before anything heavy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

Sample: TypeAlias = Mapping[str, Any]
"""Values by name: arrays, or lists of them for sequences."""

SECONDS, KERNELS = "seconds", "kernels"
MEMORY_CAP = 1 << 30


class Mode(Enum):
    REFERENCE = auto()
    """What ONNX says that the model means: the optimizer is off, and nothing loses precision."""
    DEPLOYED = auto()
    """The runtime's default options, as on a processor whose integer kernels do not saturate."""
    TIMED = auto()
    """The default options on this processor. Each sample is answered with `SECONDS` alone."""
    PROFILE = auto()
    """The fusions that every processor gets. One sample is answered with its `KERNELS` alone."""
    PLACEMENT = auto()
    """For a GPU: a sample is not run, but answered with the results that the CPU computes."""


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

    def __init__(self, message: str, cause: Cause = Cause.INVALID, sample: int = 0) -> None:
        super().__init__(message)
        self.cause, self.sample = cause, sample
        """Which of a request's samples it had come to."""

    def __reduce__(self) -> tuple[Any, ...]:
        return RunFailure, (str(self), self.cause, self.sample)


class Lost(Exception):
    """A value that the child held went with it, when a model aborted it."""


class Load(NamedTuple):
    model: bytes
    folder: str
    """Where external data is found."""
    mode: Mode
    threads: int | None = None
    packs: bool = False
    """Lay weights out for their kernels, even with the optimizer off."""
    seconds: float | None = None
    """How long one run may take."""
    capped: bool = False
    """Its tensors may take `MEMORY_CAP` bytes. Such models run one at a time."""
    save_as: str = ""
    """Where to write the graph that the optimizer makes."""


class Run(NamedTuple):
    samples: Sequence[Sample]
    holds: bool
    """Large results stay in the child."""


class Call(NamedTuple):
    """A function for the child to apply, to values that it may hold."""

    function: Callable[..., Any]
    arguments: Sequence[Any]


@dataclass(frozen=True, eq=False)
class Held:
    """A tensor that stays in the child, for as long as the parent refers to this."""

    key: tuple[int, int]
    """The child's process id, and a number of its own."""
    dtype: Any
    shape: tuple[int, ...]
    size: int
    nbytes: int
    is_all_nan: bool

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Kernel(NamedTuple):
    """One operator as it ran, with the shapes that it read and wrote."""

    op: str
    inputs: Sequence[Sequence[int]]
    outputs: Sequence[Sequence[int]]


class Packed(NamedTuple):
    """A tensor of a type that numpy lacks, in ONNX's raw layout."""

    element_type: int
    shape: tuple[int, ...]
    data: bytes
