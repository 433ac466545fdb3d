"""The two kinds of step: a rule rewrites one place, a pass looks at the whole graph."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias

import onnx_ir as ir

from qpasses.base.errors import RuleError
from qpasses.base.options import Option, Options
from qpasses.rewrite.matching import (
    Parameter,
    Pattern,
    PatternFunction,
    last_nodes,
    names_in,
    parameter_names,
    trace,
)
from qpasses.validation.numerics import Numerics

Replacement: TypeAlias = ir.Value | Sequence[ir.Value | None]
"""What stands in for each output of a rule's root. None, or nothing, for an unused output."""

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
        """Say whether the target or the user asked for it, so that it may raise the opset."""
        return self.lowers or self.numerics == Numerics.LOSSY

    @property
    def summary(self) -> str:
        return " ".join(self.doc.partition("\n\n")[0].split())


@dataclass(frozen=True, eq=False, kw_only=True)
class Rule(Step):
    patterns: Sequence[Pattern]
    parameters: Mapping[str, Parameter]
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
    groups = [group if isinstance(group, Sequence) else [group] for group in patterns]

    def define(function: Callable[..., Replacement]) -> Rule:
        hints = typing.get_type_hints(function)
        builder, *names = parameter_names(function) or [""]
        parameters = {name: Parameter.of(hints.get(name)) for name in names}
        written = [pattern for group in groups for pattern in group]
        traced = checked_patterns(f"rule {function.__name__}", function, written, parameters)
        if not traced or not all(map(last_nodes, traced)):
            raise mistake(function, f"rule {function.__name__}: a pattern must end in an operator")
        if not builder or (builder != "b" and builder in names_in(traced[0])):
            raise mistake(function, f"rule {function.__name__}: its first parameter is the builder")
        return Rule(
            **_identity(function),
            numerics=numerics,
            when=when,
            options=options,
            lowers=lowers,
            patterns=traced,
            parameters=parameters,
            function=function,
        )

    return define


def lowering(
    *patterns: PatternFunction | Sequence[PatternFunction],
    numerics: Numerics,
    when: Condition | None = None,
    options: Sequence[Option] = (),
) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make a rule that fires only on nodes the target objects to, and may raise the opset."""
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
    """List the rules and passes that these modules define, in the order they are written."""
    return tuple(
        item
        for module in modules
        for item in vars(module).values()
        if isinstance(item, Rule | Pass) and not _is_imported(item, module)
    )


def _is_imported(step: Rule | Pass, module: ModuleType) -> bool:
    """Say whether the module that defines the step's function also holds the step."""
    home = inspect.getmodule(step.function) or module
    return home is not module and any(item is step for item in vars(home).values())


def checked_patterns(
    owner: str,
    function: Callable[..., object],
    patterns: Sequence[PatternFunction],
    parameters: Mapping[str, Parameter],
) -> list[Pattern]:
    """Trace the patterns, and reject a parameter that would keep one from ever matching."""
    try:
        traced = [trace(pattern) for pattern in patterns]
    except (TypeError, ValueError) as error:
        raise mistake(function, f"{owner}: {error}") from error
    bound = [names_in(pattern) for pattern in traced]
    for name, parameter in parameters.items():
        if not (any if parameter.optional else all)(name in names for names in bound):
            lacking = next((names for names in bound if name not in names), set())
            names = ", ".join(sorted(lacking)) or "nothing"
            raise mistake(function, f"{owner}: {name!r} is not in its pattern, which binds {names}")
    return traced


def mistake(function: Callable[..., object], message: str) -> RuleError:
    """Make the error for a mistake in a rule, with the file and line of its function."""
    code = inspect.unwrap(function).__code__
    return RuleError(f"{code.co_filename}:{code.co_firstlineno}: {message}")


def _identity(function: Callable[..., object]) -> dict[str, Any]:
    return {"name": function.__name__, "doc": inspect.cleandoc(function.__doc__ or "")}
