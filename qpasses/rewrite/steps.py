"""The two kinds of step: a rule rewrites one place, a pass looks at the whole graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import cleandoc
from types import ModuleType
from typing import Any, TypeAlias

import onnx_ir as ir

from qpasses.numerics import Numerics
from qpasses.options import Option, Options

Replacement: TypeAlias = ir.Value | Sequence[ir.Value | None]
"""What stands in for each output of a rule's root. None, or nothing, for an unused output."""

PatternFunction: TypeAlias = Callable[..., Any]
Condition: TypeAlias = Callable[[Options], object]
Survey: TypeAlias = Callable[[ir.Model], object]


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    name: str
    doc: str
    numerics: Numerics
    when: Condition | None = None
    """The step runs only under options for which this holds."""
    options: Sequence[Option] = ()
    """Those that it declares. A `when` that is an option is one of them."""
    lowers: bool = False
    """The step exists to remove nodes that the target objects to."""

    @property
    def is_required(self) -> bool:
        """The target or the user asked for it, so it may raise the opset and need lowering."""
        return self.lowers or self.numerics == Numerics.LOSSY

    @property
    def summary(self) -> str:
        return " ".join(self.doc.partition("\n\n")[0].split())


@dataclass(frozen=True, eq=False, kw_only=True)
class Rule(Step):
    patterns: tuple[PatternFunction, ...]
    function: Callable[..., Replacement]


@dataclass(frozen=True, eq=False, kw_only=True)
class Pass(Step):
    function: Callable[..., None]
    survey: Survey | None = None


def rule(
    *patterns: PatternFunction | Sequence[PatternFunction],
    numerics: Numerics,
    when: Condition | None = None,
    options: Sequence[Option] = (),
    lowers: bool = False,
) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make a rule of a function that builds the replacement for a match of any pattern.

    The function takes a `Builder`, then pattern variables by name. Their annotations narrow the
    match: `Const`, `Dequantized` or any class with an `of(value)` that may give None; `Node` for
    the producer of an output named with `_outputs`; `| None` for an optional input.
    """
    flat = tuple(
        one for some in patterns for one in (some if isinstance(some, Sequence) else [some])
    )
    return lambda function: Rule(
        **_identity(function),
        numerics=numerics,
        when=when,
        options=options,
        lowers=lowers,
        patterns=flat,
        function=function,
    )


def lowering(
    *patterns: PatternFunction | Sequence[PatternFunction],
    numerics: Numerics,
    when: Condition | None = None,
    options: Sequence[Option] = (),
) -> Callable[[Callable[..., Replacement]], Rule]:
    """A rule that fires only on nodes the target objects to, and may raise the opset to do so."""
    return rule(*patterns, numerics=numerics, when=when, options=options, lowers=True)


def graph_pass(
    *,
    numerics: Numerics,
    when: Condition | None = None,
    options: Sequence[Option] = (),
    lowers: bool = False,
    survey: Survey | None = None,
) -> Callable[[Callable[..., None]], Pass]:
    """Make a pass of a function that edits the graph through an `Editor`.

    A `survey` looks at the model before any step has changed it. What it finds is the function's
    second argument.
    """
    return lambda function: Pass(
        **_identity(function),
        numerics=numerics,
        when=when,
        options=options,
        lowers=lowers,
        survey=survey,
        function=function,
    )


def steps_in(*modules: ModuleType) -> tuple[Step, ...]:
    """The rules and passes of these modules, in the order they are written."""
    found = (item for module in modules for item in vars(module).values())
    return tuple(item for item in found if isinstance(item, Step))


def _identity(function: Callable[..., object]) -> dict[str, Any]:
    return {"name": function.__name__, "doc": cleandoc(function.__doc__ or "")}
