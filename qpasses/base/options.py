"""What a caller may ask of a run. Flags, file keys and Python keywords all come from here."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from typing import Any, TypeAlias

from qpasses.base.errors import UsageError
from qpasses.base.text import spelled_right

StrPath: TypeAlias = str | PathLike[str]

MAX_DB = 300.0
"""An SNR that stands for no error at all, since JSON lacks infinity."""


@dataclass(frozen=True, eq=False)
class Option:
    """One option. `qpasses.optimize(..., fast_math=True)` is `--fast-math` on the command line.

    With a `metavar` or `choices` it takes a value; without, it is a switch.
    """

    name: str
    help: str
    default: Any = None
    metavar: str | None = None
    choices: Sequence[str] | None = None
    parse: Callable[[str], Any] = str
    """Turns the flag's text into a value; for a repeatable one, into a list or dict of them."""
    check: Callable[[Options], None] | None = None
    """Raises UsageError if the option, when it is given, does not go with the others."""
    commands: Sequence[str] = ("optimize",)
    flag: str | None = None

    def __call__(self, options: Options) -> Any:
        """Give its value in a run. So an option can be the `when` of a rule."""
        return options.for_rules.get(self.name, self.default)


def _names(text: str) -> list[str]:
    return [name for name in text.split(",") if name]


def _path(text: str) -> list[str]:
    return [text]


# argparse quotes these two functions' names in its errors.
def input_shape(text: str) -> dict[str, list[int]]:
    name, sizes = text.rsplit("=", 1)
    return {name: [int(size) for size in _names(sizes)]}


def dim(text: str) -> dict[str, int]:
    name, size = text.rsplit("=", 1)
    return {name: int(size)}


def _option(commands: str, default: Any, help: str, **rest: Any) -> Any:
    option = Option("", help, default, commands=commands.split(), **rest)
    return field(default_factory=lambda: default, metadata={"option": option})


_REWRITING = "optimize quantize inspect"
_ALL = f"{_REWRITING} verify compare"
_RUNNING = "optimize quantize verify compare"
DEFAULTS: dict[str, dict[str, Any]] = {"quantize": {"target": "onnxruntime"}}
"""Where a command's default is not the option's own."""


@dataclass(frozen=True, kw_only=True)
class Options:
    target: str = _option(
        _REWRITING, "generic", "what the result is for; `qpasses rules` names all", metavar="NAME"
    )
    inputs: Sequence[Mapping[str, Any] | StrPath] = _option(
        _ALL, (), "samples: a recording, .npz or .npy files or folders, or a .txt of texts",
        metavar="PATH", parse=_path,
    )  # fmt: skip
    verify: bool = _option("optimize quantize inspect", True, "skip validation", flag="--no-verify")
    runtime: str = _option("verify", "onnxruntime", "where to run CANDIDATE", metavar="NAME")
    benchmark: bool = _option(
        "optimize quantize", False, "time IN and OUT on onnxruntime, or on OpenVINO for that target"
    )
    external_data: bool | None = _option(
        "optimize quantize",
        None,
        "write the weights to a file beside OUT (default: as IN has them)",
    )

    input_shapes: Mapping[str, Sequence[int]] = _option(
        _ALL, {}, "pin an input's shape; repeatable",
        metavar="NAME=1,3,224,224", parse=input_shape, flag="--input-shape",
    )  # fmt: skip
    dims: Mapping[str, int] = _option(
        _ALL, {}, "pin a named dimension; repeatable", metavar="NAME=N", parse=dim, flag="--dim"
    )
    outputs: Sequence[str] = _option(
        _ALL, (), "cut the model down to these values", metavar="NAME,...", parse=_names
    )
    freeze_initializers: bool = _option(_ALL, False, "make inputs that have a default constant")
    last_token: bool = _option(
        _ALL, False, "compute a language model's logits for the last position alone"
    )
    skip_padding: bool = _option(_ALL, False, "let outputs be zero at padded positions")
    opset: int | None = _option(_REWRITING, None, "raise the opset to N", metavar="N", parse=int)

    rules: Sequence[object] = _option(
        f"{_ALL} rules", (), "add the rules, targets and operators that this file defines",
        metavar="FILE.py", parse=_path,
    )  # fmt: skip
    only: Sequence[str] = _option(
        "optimize inspect", (), "run these rules alone", metavar="RULE,...", parse=_names
    )
    disable: Sequence[str] = _option(
        _REWRITING, (), "leave these rules out", metavar="RULE,...", parse=_names
    )
    keep: Sequence[str] = _option(
        _REWRITING, (), "leave these nodes as they are", metavar="NODE,...", parse=_names
    )
    exact: bool = _option("optimize inspect", False, "run only rules that keep every bit")

    min_snr: float | None = _option(
        _RUNNING, None, "the least signal over error of any output", metavar="DB", parse=float
    )
    max_kl: float | None = _option(
        "quantize compare", None, "the most KL divergence of a language model's logits",
        metavar="NATS", parse=float,
    )  # fmt: skip

    test_inputs: Sequence[Mapping[str, Any] | StrPath] = _option(
        "quantize", (), "the samples to judge on, in place of a share of --inputs",
        metavar="PATH", parse=_path,
    )  # fmt: skip
    evaluate: str | Callable[[str], float] | None = _option(  # noqa: RUF009
        "quantize", None, "a command that scores the model at {}; its last line is the score",
        metavar="COMMAND",
    )  # fmt: skip
    max_drop: float | None = _option(
        "quantize", None, "how far that score may fall below the original's",
        metavar="D", parse=float,
    )  # fmt: skip
    threads: int | None = _option(
        "optimize quantize compare", None, "how many threads the result will run on",
        metavar="N", parse=int,
    )  # fmt: skip
    cpu: str | None = _option(
        "optimize quantize", None, "the only kind of CPU that the result will run on",
        choices=("avx2", "vnni", "arm"),
    )  # fmt: skip

    for_rules: Mapping[str, Any] = field(default_factory=dict)
    """The values of the options that rules declare. The library checks them."""

    @classmethod
    def of(cls, command: str, /, **keywords: Any) -> Options:
        """Make the options of a command; raise UsageError for one that it would ignore."""
        own = {name: keywords.pop(name) for name in [*keywords] if name in OPTIONS}
        if keywords and command not in _REWRITING:
            raise UsageError(f"{command} cannot honour the option {min(keywords)!r}; leave it out")
        options = cls(**DEFAULTS.get(command, {}) | own, for_rules=keywords)
        for name in own:
            given, option = getattr(options, name), OPTIONS[name]
            is_set = given != option.default and (given or option.default not in ((), {}))
            if is_set and command not in option.commands:
                raise UsageError(f"{command} cannot honour the option {name!r}; leave it out")
        if not abs(options.min_snr or 0) <= MAX_DB:
            raise UsageError(f"--min-snr takes a number of decibels from -{MAX_DB:g} to {MAX_DB:g}")
        if options.max_kl is not None and not 0 <= options.max_kl < math.inf:
            raise UsageError("--max-kl takes a finite number that is not negative")
        if command == "quantize" and options.max_kl == 0:
            raise UsageError("no quantized model has a KL of 0; pass --max-kl a number above it")
        if (options.evaluate is None) != (options.max_drop is None):
            raise UsageError("--evaluate and --max-drop go together; give both")
        if not 0 <= (options.max_drop or 0) < math.inf:
            raise UsageError("--max-drop takes a finite number that is not negative")
        if options.threads is not None and options.threads < 1:
            raise UsageError("--threads takes a number from 1 up")
        if command == "optimize" and options.min_snr is not None and not options.verify:
            raise UsageError("--min-snr is measured by validation; leave out --no-verify")
        if options.target == "onnxruntime-arm" and options.cpu not in (None, "arm"):
            raise UsageError(f"--target onnxruntime-arm does not go with --cpu {options.cpu}")
        if (options.target, options.cpu) in (("onnxruntime", "arm"), ("onnxruntime-arm", None)):
            return replace(options, target="onnxruntime-arm", cpu="arm")
        return options

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            given = getattr(self, name)
            if option.choices and given is not None:
                spelled_right(name, given, option.choices)
            if option.default == ():
                object.__setattr__(self, name, _listed(given))


def _listed(given: Any) -> list[Any]:
    """Give a list, without taking apart one item that stands where several may."""
    if hasattr(given, "get_next"):  # onnxruntime's CalibrationDataReader.
        return list(iter(given.get_next, None))
    is_one = isinstance(given, str | Mapping) or hasattr(given, "shape")
    if isinstance(given, tuple) and all(hasattr(part, "shape") for part in given):
        is_one = len({len(part.shape) for part in given}) > 1  # A stack, and its labels.
    if is_one or not isinstance(given, Iterable):
        return [] if given is None else [given]
    return list(given)


OPTIONS: dict[str, Option] = {
    one.name: replace(one.metadata["option"], name=one.name)
    for one in fields(Options)
    if one.metadata
}
