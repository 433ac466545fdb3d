"""What a caller may ask of a run. The command line and the Python keywords both fill this."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, TypeAlias

from qpasses.errors import UsageError
from qpasses.spelling import spelled_right

StrPath: TypeAlias = str | PathLike[str]

RUNTIMES = ("onnxruntime", "openvino", "tract", "opencv")
FLOAT8_TYPES = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
FLOAT8_SCALES = ("max", "rms")
FLOAT8_OPSET = 19


@dataclass(frozen=True, kw_only=True)
class Options:
    target: str = "generic"
    inputs: Sequence[Mapping[str, Any] | StrPath] = ()
    """Samples to validate on: arrays by input name, or .npz files. Generated when empty."""
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    """Values to cut the model down to."""
    freeze_initializers: bool = False
    """Treat initializers that are also inputs as constants."""
    only: Sequence[str] = ()
    disable: Sequence[str] = ()
    keep: Sequence[str] = ()
    """Names of nodes that no rule may rewrite or remove."""
    rules: Sequence[object] = ()
    """More rules, passes and targets, or Python files that define them."""
    exact: bool = False
    opset: int | None = None
    qlinear: bool = False
    """Under `standard`, turn DQ, Conv or MatMul, Q into QLinearConv or QLinearMatMul."""
    float8: str | None = None
    """The type to quantize matmuls to: one of `FLOAT8_TYPES`."""
    float8_scale: str = "max"
    """A float8 scale comes from the largest magnitude (`max`) or the root mean square (`rms`)."""
    min_snr: float | None = None
    """Fail if a lossy rewrite leaves any output with fewer decibels of signal over error."""
    verify: bool = True
    benchmark: bool = False
    """Time the original and the result on this machine, for the report."""
    runtime: str = "onnxruntime"
    """Where `verify` runs the candidate: one of `RUNTIMES`."""
    external_data: bool | None = None
    """Whether weights go to a file beside the model. By default, if the input's were there."""

    def __post_init__(self) -> None:
        # One item where a list is expected would otherwise be taken apart, letter by letter.
        for name in ("inputs", "outputs", "only", "disable", "keep", "rules"):
            given = getattr(self, name)
            if isinstance(given, str) or not isinstance(given, Sequence | Set):
                object.__setattr__(self, name, [] if given is None else [given])
        spelled_right("runtime", self.runtime, RUNTIMES)
        self._check_float8()
        if self.min_snr is not None and not self.verify:
            raise UsageError("--min-snr is measured by validation; leave out --no-verify")

    def refuse(self, names: Collection[str], command: str) -> None:
        """Raise UsageError if any of these, which the command would ignore, is not its default."""
        defaults = Options()
        for name in names:
            given, default = getattr(self, name), getattr(defaults, name)
            if given != default and (given or default not in ((), {})):
                raise UsageError(f"{command} cannot honour the option {name!r}; leave it out")

    def _check_float8(self) -> None:
        spelled_right("float8 scale", self.float8_scale, FLOAT8_SCALES)
        if self.float8 is None:
            return
        spelled_right("float8 type", self.float8, FLOAT8_TYPES)
        if self.exact:
            raise UsageError("--float8 changes values, which --exact forbids; pass one of them")
        if self.opset is not None and self.opset < FLOAT8_OPSET:
            raise UsageError(f"--float8 needs opset {FLOAT8_OPSET}; raise --opset or leave it out")
