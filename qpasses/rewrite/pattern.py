"""What qpasses adds to onnxscript's pattern language: choices, repeats and named sub-patterns."""

from __future__ import annotations

import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, Self, dataclass_transform

import onnx_ir as ir

from qpasses.graph.operators import COMMUTATIVE
from qpasses.rewrite.matching import (
    Choice,
    Match,
    Parameter,
    Pattern,
    PatternFunction,
    Search,
    last_nodes,
)
from qpasses.rewrite.steps import Rule, checked_patterns


def any_of(*operators: str) -> list[PatternFunction]:
    """Match one node of any of these operators, whatever its inputs. `x` is the first."""

    def single(operator: str) -> PatternFunction:
        domain, _, op_type = operator.rpartition(".")
        return lambda op, x: getattr(op, op_type)(x, _domain=domain, _allow_other_inputs=True)

    return [single(operator) for operator in operators]


def either(*alternatives: Pattern, name: str | None = None) -> Pattern:
    """Match the first alternative with which the whole pattern matches."""
    return Choice(alternatives, name)


def optional(step: Pattern, otherwise: Pattern = None) -> Pattern:
    """Match a step that may be left out: `optional(op.Cast(x))` is that Cast, or else `x`.

    A step of several nodes says what stands there `otherwise`.
    """
    return either(step, otherwise or step.producer().inputs[0])


def skipping(step: Callable[[Pattern], Pattern], x: Pattern, at_most: int = 4) -> Pattern:
    """Match `x` behind as many repeats of a step as there are: `skipping(op.Cast, x)`."""
    return either(step(skipping(step, x, at_most - 1)), x) if at_most else x


def where(
    test: Callable[[ir.Value], object], pattern: Pattern = None, name: str | None = None
) -> Pattern:
    """Match a value that passes the test, and that matches the pattern if one is given."""
    return Choice([pattern] if pattern else [], name, test)


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class SubPattern:
    """A pattern with a name and variables of its own, to annotate a rule's parameter with.

    A subclass has a `pattern` and, as annotated fields, the variables it wants. Those narrow
    the match as a rule's parameters do, so a field may be a sub-pattern in turn.
    """

    pattern: ClassVar[PatternFunction]
    _traced: ClassVar[Pattern]
    _parameters: ClassVar[dict[str, Parameter]]
    value: ir.Value
    nodes: Sequence[ir.Node]
    """Those that it matched, nested sub-patterns included. The producer of `value` is first."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)
        hints = typing.get_type_hints(cls, localns={cls.__name__: cls})
        cls._parameters = {field.name: Parameter.of(hints[field.name]) for field in fields(cls)[2:]}
        (cls._traced,) = checked_patterns(cls.__name__, cls.pattern, [cls.pattern], cls._parameters)

    def holds(self) -> bool:
        """Say whether the match counts. If not, the search goes on."""
        return True

    @classmethod
    def of(cls, value: ir.Value | None) -> Self | None:
        """Give the first match that ends at the value."""
        if value is None:
            return None

        search = Search(cls._parameters, lambda match: cls._from(value, match).holds())
        matches = search.run(cls._traced, value)
        return cls._from(value, matches[0]) if matches else None

    @classmethod
    def _from(cls, value: ir.Value, match: Match) -> Self:
        return cls(value, matched_nodes(match), **match.arguments)


def matched_nodes(match: Match) -> list[ir.Node]:
    """List the nodes of a match and of its sub-patterns."""
    views = [view for view in match.arguments.values() if isinstance(view, SubPattern)]
    return list(dict.fromkeys([*match.nodes, *(node for view in views for node in view.nodes)]))


def bound_values(arguments: dict[str, object]) -> Iterator[object]:
    """List what a match hands to its rule, within sub-patterns too."""
    for argument in arguments.values():
        yield getattr(argument, "value", argument)
        if isinstance(argument, SubPattern):
            yield from bound_values(vars(argument))


class Matcher:
    """One pattern of a rule, for one of the operators that it may end in."""

    def __init__(self, rule: Rule, pattern: Pattern, operator: tuple[str, str]) -> None:
        self.rule, self.operator, self._pattern = rule, operator, pattern
        self._search = Search(rule.parameters)

    @classmethod
    def all_for(cls, rule: Rule) -> Iterator[Matcher]:
        for pattern in rule.patterns:
            roots = last_nodes(pattern) or ()
            for operator in dict.fromkeys((str(root.domain), root.op_type) for root in roots):
                yield cls(rule, pattern, operator)

    def matches(self, node: ir.Node) -> list[Match]:
        return self._search.run(self._pattern, node.outputs[0]) if node.outputs else []

    def suits(self, sources: Sequence[str | None]) -> bool:
        """Say whether it could match a node whose first inputs come from these operators."""
        orders = [sources, sources[::-1]] if self.operator[1] in COMMUTATIVE else [sources]
        return any(
            all(
                nodes is None or any(node.op_type == source for node in nodes)
                for nodes, source in zip(map(last_nodes, root.inputs), order, strict=False)
            )
            for root in last_nodes(self._pattern) or ()
            for order in orders
        )
