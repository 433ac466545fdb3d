"""What a caller may ask of a run. The command line and the Python keywords both fill this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, TypeAlias

StrPath: TypeAlias = str | PathLike[str]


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
    verify: bool = True

    def __post_init__(self) -> None:
        # One item where a list is expected would otherwise be taken apart, letter by letter.
        for name in ("inputs", "outputs", "only", "disable", "keep", "rules"):
            given = getattr(self, name)
            if isinstance(given, str) or not isinstance(given, Sequence | Set):
                object.__setattr__(self, name, [] if given is None else [given])

    external_data: bool | None = None
    """Whether weights go to a file beside the model. By default, if the input's were there."""
