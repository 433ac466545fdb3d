"""Match an onnxscript pattern against the graph, with backtracking.

onnxscript's own matcher never revisits a choice, so each operand order and each optional step
would need a pattern of its own. Here one pattern covers them all.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeAlias

import onnx_ir as ir
from onnxscript.rewriter import _pattern_ir as language

from qpasses.graph.operators import COMMUTATIVE, attribute

Pattern: TypeAlias = Any
"""A value of onnxscript's pattern language: a variable, or what `op.Add(x, y)` gives."""
PatternFunction: TypeAlias = Callable[..., Pattern]

_Goals: TypeAlias = tuple[tuple[Pattern, ir.Value | None], ...]
_Bound: TypeAlias = dict[Any, Any]
"""What each name stands for, as (value, argument), and the node that each pattern node matched."""


class Choice(language.ValuePattern):
    """A value that passes the test and matches one of the alternatives, if there are any."""

    def __init__(
        self,
        alternatives: Sequence[Pattern],
        name: str | None = None,
        test: Callable[[ir.Value], object] | None = None,
    ) -> None:
        super().__init__(name, check=test and (lambda _context, value: test(value)))
        self.alternatives = alternatives


@dataclass(frozen=True)
class Parameter:
    """What an annotation asks of a matched value, and how it makes an argument of it."""

    narrow: Callable[[ir.Value], object] | None = None
    optional: bool = True

    @classmethod
    def of(cls, annotation: object) -> Parameter:
        kinds = typing.get_args(annotation) or (annotation,)
        narrow = ir.Value.producer if kinds[0] is ir.Node else getattr(kinds[0], "of", None)
        return cls(narrow, optional=type(None) in kinds)


_UNUSED = Parameter()


@dataclass(frozen=True)
class Match:
    arguments: dict[str, Any]
    nodes: list[ir.Node]
    """The root first."""


def parameter_names(function: Callable[..., object]) -> Sequence[str]:
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        return list(inspect.signature(function).parameters)
    code = function.__code__  # Far quicker than a signature, over hundreds of patterns.
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def trace(function: PatternFunction) -> Pattern:
    """Call a pattern function with a variable for each of its parameters."""
    result = function(language.onnxop, *map(language.Var, parameter_names(function)[1:]))
    result = result[0] if isinstance(result, list | tuple) else result
    if not isinstance(result, language.ValuePattern):
        raise ValueError("a pattern must return what `op` builds")
    if any(isinstance(part, language.Constant | int | float) for part in _parts(result)):
        raise ValueError("a literal in a pattern matches approximately; bind a Const and test it")
    return root.outputs[0] if (root := result.producer()) else result


def names_in(pattern: Pattern) -> set[str]:
    """List the names that a match of the pattern may bind."""
    return {part.name for part in _parts(pattern) if part.name}


def last_nodes(pattern: Pattern) -> list[language.NodePattern] | None:
    """List the pattern nodes that may compute the value; None if any node may, or none."""
    if pattern is not None and (node := pattern.producer()):
        return [node]
    choices = [last_nodes(choice) for choice in _alternatives(pattern)]
    return [node for nodes in choices for node in nodes or ()] if choices and all(choices) else None


class Search:
    """The search for one pattern that ends at one value."""

    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        accept: Callable[[Match], object] = lambda match: True,
    ) -> None:
        self._parameters, self._accept = parameters, accept

    def run(self, pattern: Pattern, value: ir.Value) -> list[Match]:
        """Give a match for each order of operands, with the earliest alternatives that fit."""
        return self._solve(((pattern, value),), {ir.Graph: value.graph})

    def _solve(self, goals: _Goals, bound: _Bound) -> list[Match]:
        if not goals:
            return self._finish(bound)
        (pattern, value), rest = goals[0], goals[1:]
        if pattern is None or value is None:
            absent = value is None and self._may_be_absent(pattern, bound)
            return self._solve(rest, bound) if absent else []
        node, expected = value.producer(), pattern.producer()
        if expected and (node is None or node.op_type != expected.op_type):
            return []
        if (check := pattern.check_method) and not check(None, value):
            return []
        if (named := self._bind(pattern.name, value, bound)) is None:
            return []
        if node and expected:
            is_that_output = node.outputs[pattern.output_index :][:1] == (value,)
            return self._solve_node(expected, node, rest, named) if is_that_output else []
        if not (alternatives := _alternatives(pattern)):
            return self._solve(rest, named)
        attempts = (self._solve(((choice, value), *rest), named) for choice in alternatives)
        return next(filter(None, attempts), [])

    def _solve_node(
        self, expected: language.NodePattern, node: ir.Node, rest: _Goals, bound: _Bound
    ) -> list[Match]:
        if expected in bound:
            return self._solve(rest, bound) if bound[expected] is node else []
        inputs, spare = tuple(node.inputs), len(expected.inputs) - len(node.inputs)
        if (
            not expected.domain.matches(node.domain)
            or node.graph is not bound[ir.Graph]
            or (spare < 0 and not expected.allow_other_inputs)
            or len(node.outputs) < len(expected.outputs)
            or (expected.check_method and not expected.check_method(None, node))
            or (attributes := _attributes(expected, node)) is None
        ):
            return []
        named: _Bound | None = {**bound, expected: node}
        outputs = zip((output.name for output in expected.outputs), node.outputs, strict=False)
        for name, item in (*outputs, *attributes):
            if (named := named and self._bind(name, item, named)) is None:
                return []
        assert named is not None
        orders = [inputs + (None,) * spare]
        if node.op_type in COMMUTATIVE and len(expected.inputs) == len(set(inputs)) == 2:
            orders.append(inputs[::-1])
        goals = [(*zip(expected.inputs, order, strict=False), *rest) for order in orders]
        return [match for goal in goals for match in self._solve(goal, named)]

    def _may_be_absent(self, pattern: Pattern, bound: _Bound) -> bool:
        if pattern is None:
            return True
        if pattern.producer() or pattern.check_method or pattern.name in bound:
            return False
        choices = [self._may_be_absent(choice, bound) for choice in _alternatives(pattern)]
        return any(choices or [True]) and self._parameters.get(pattern.name, _UNUSED).optional

    def _bind(self, name: str | None, item: Any, bound: _Bound) -> _Bound | None:
        if name is None or item is None:
            return bound
        if name in bound:
            return bound if bound[name][0] == item else None
        narrow = self._parameters.get(name, _UNUSED).narrow
        argument = narrow(item) if narrow else item
        return None if argument is None else {**bound, name: (item, argument)}

    def _finish(self, bound: _Bound) -> list[Match]:
        if not all(name in bound or wanted.optional for name, wanted in self._parameters.items()):
            return []
        arguments = {name: bound[name][1] if name in bound else None for name in self._parameters}
        nodes = [node for key, node in bound.items() if type(key) is language.NodePattern]
        match = Match(arguments, nodes)
        return [match] if self._accept(match) else []


def _attributes(expected: language.NodePattern, node: ir.Node) -> list[tuple[Any, Any]] | None:
    """Pair the pattern's attribute variables with the node's attributes; None if any differs."""
    if not expected.allow_other_attributes and not set(node.attributes) <= set(expected.attributes):
        return None
    found = []
    for name, pattern in expected.attributes.items():
        stated = node.attributes.get(name)
        if stated is None and (default := attribute(node, name)) is not None:
            stated = ir.convenience.convert_attribute(name, default)
        if not (pattern.name if stated is None else pattern.matches(stated)):
            return None
        found.append((pattern.name, stated))
    return found


def _alternatives(pattern: Pattern) -> Sequence[Pattern]:
    """List the alternatives of a `Choice`, or of either kind of onnxscript's `OrValue`."""
    kind = type(pattern)
    if kind is language.OpIdDispatchOr:
        return [choice for _, choice in pattern._op_to_pattern.values()]
    if kind is language.BacktrackingOr:
        return list(pattern._values)
    return pattern.alternatives if kind is Choice else ()


def _parts(root: Pattern) -> Iterator[Any]:
    """Walk over the values and attributes of a pattern, each once."""
    pending, seen = [root], {None}
    while pending:
        if (part := pending.pop()) not in seen:
            seen.add(part)
            yield part
            pending += _alternatives(part)
            if isinstance(part, language.NodeOutputPattern):
                node = part.producer()
                pending += [*node.inputs, *node.outputs, *node.attributes.values()]
