"""Compile a rule's patterns into onnxscript matchers, with a quick test to run before each."""

from __future__ import annotations

import inspect
import itertools
import math
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter.pattern import OpsetPatternBuilder, Pattern, Var

from qpasses.errors import RuleError
from qpasses.graph.operators import COMMUTATIVE, input_at
from qpasses.rewrite.steps import PatternFunction, Rule


def any_of(*operators: str) -> list[PatternFunction]:
    """Patterns for one node of any of these operators, whatever its inputs. `x` is the first."""

    def single(operator: str) -> PatternFunction:
        domain, _, op_type = operator.rpartition(".")
        return lambda op, x: getattr(op, op_type)(x, _domain=domain, _allow_other_inputs=True)

    return [single(operator) for operator in operators]


@dataclass(frozen=True)
class _Parameter:
    """A parameter of a rule's function, and how a matched value becomes its argument."""

    narrow: Callable[[ir.Value], object] | None
    optional: bool

    def admits(self, value: ir.Value | None) -> bool:
        if value is None:
            return self.optional
        return self.narrow is None or self.narrow(value) is not None


@cache
def _parameters(rule: Rule) -> dict[str, _Parameter]:
    hints = typing.get_type_hints(rule.function)
    parameters = {}
    for name in list(inspect.signature(rule.function).parameters)[1:]:
        kinds = typing.get_args(hints.get(name)) or (hints.get(name),)
        narrow = ir.Value.producer if kinds[0] is ir.Node else getattr(kinds[0], "of", None)
        parameters[name] = _Parameter(narrow, optional=type(None) in kinds)
    return parameters


class _Commuting:
    """An `op` that swaps the operands of the commutative nodes it is told to."""

    def __init__(self, op: Any, swaps: tuple[bool, ...]) -> None:
        self._op, self._swaps = op, swaps
        self.choices = 0
        self.has_literal = False

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        def build(*inputs: Any, **attributes: Any) -> Any:
            self.has_literal |= any(isinstance(one, int | float | Sequence) for one in inputs)
            if op_type in COMMUTATIVE and len(inputs) == 2:
                self.choices += 1
                if self._swaps and self._swaps[self.choices - 1]:
                    inputs = inputs[::-1]
            return getattr(self._op, op_type)(*inputs, **attributes)

        return build


class Matcher:
    """One operand order of one pattern of a rule. Not to be shared between threads."""

    def __init__(self, rule: Rule, pattern: PatternFunction, swaps: tuple[bool, ...] = ()) -> None:
        self.rule = rule
        self._pattern, self._swaps = pattern, swaps
        self._parameters = _parameters(rule)
        self._root = self._trace(OpsetPatternBuilder("")).producer()
        self.operator: tuple[str, str] = self._root.op_identifier()[:2]

    @classmethod
    def all_for(cls, rule: Rule) -> Iterator[Matcher]:
        for pattern in rule.patterns:
            yield (written := cls(rule, pattern))
            for swaps in itertools.product((False, True), repeat=written._choices):
                if any(swaps):
                    yield cls(rule, pattern, swaps)

    def match(self, model: ir.Model, node: ir.Node) -> tuple[dict[str, Any], list[ir.Node]] | None:
        """The rule's arguments and the matched nodes, if the pattern ends at this node."""
        for position, admits in self._operand_tests:
            if not admits(input_at(node, position)):
                return None
        if (found := self._bind(model, node)) is None:
            return None
        bindings, matched = found
        arguments = {}
        for name, parameter in self._parameters.items():
            argument = bindings.get(name)
            if argument is None and not parameter.optional:
                return None
            narrow = parameter.narrow
            arguments[name] = narrow(argument) if narrow and argument is not None else argument
            if argument is not None and arguments[name] is None:
                return None
        return arguments, matched

    def suits(self, sources: Sequence[str | None]) -> bool:
        """Whether it could match a node whose first inputs come from these operators."""
        expected = (one and one.producer() for one in self._root.inputs)
        pairs = zip(expected, sources, strict=False)
        return all(node is None or node.op_type == source for node, source in pairs)

    def _bind(self, model: ir.Model, node: ir.Node) -> tuple[dict[str, Any], list[ir.Node]] | None:
        if (names := self._flat_names) and len(node.inputs) <= self._most_inputs and node.outputs:
            return dict(zip(names, node.inputs, strict=False)), [node]
        assert node.graph is not None
        match = self._compiled.match(model, node.graph, node, check_nodes_are_removable=False)
        return (match.bindings, list(match.nodes)) if match else None

    def _trace(self, op: Any) -> Any:
        code = self._pattern.__code__
        variables = [
            Var(name, can_match_none=self._may_be_absent(name))
            for name in code.co_varnames[1 : code.co_argcount]
        ]
        commuting = _Commuting(op, self._swaps)
        outputs = self._pattern(commuting, *variables)
        self._choices = commuting.choices
        if commuting.has_literal:
            raise RuleError(
                f"rule {self.rule.name}: a literal in a pattern matches approximately; "
                "bind a Const and test it"
            )
        return outputs[0] if isinstance(outputs, list | tuple) else outputs

    def _may_be_absent(self, name: str) -> bool:
        return name not in self._parameters or self._parameters[name].optional

    @cached_property
    def _flat_names(self) -> list[str] | None:
        """The variables of a pattern that is one node of distinct inputs, and needs no matcher."""
        root = self._root
        names = [one.name for one in root.inputs if type(one) is Var and one.name]
        plain = not root.attributes and root.allow_other_attributes and root.check_method is None
        unnamed = len(root.outputs) == 1 and root.outputs[0].name is None
        return names if plain and unnamed and len(set(names)) == len(root.inputs) else None

    @cached_property
    def _most_inputs(self) -> float:
        return math.inf if self._root.allow_other_inputs else len(self._root.inputs)

    @cached_property
    def _compiled(self) -> Pattern:
        return Pattern(lambda op: self._trace(op))

    @cached_property
    def _operand_tests(self) -> list[tuple[int, Callable[[ir.Value | None], bool]]]:
        tests = [(position, self._test(one)) for position, one in enumerate(self._root.inputs)]
        return [(position, test) for position, test in tests if test is not None]

    def _test(self, expected: Any) -> Callable[[ir.Value | None], bool] | None:
        if expected is None:
            return None
        if (source := expected.producer()) is None:
            parameter = self._parameters.get(expected.name)
            return parameter.admits if parameter and parameter.narrow else None
        op_type = source.op_type
        deeper = [(position, self._test(one)) for position, one in enumerate(source.inputs)]

        def is_computed_so(value: ir.Value | None) -> bool:
            node = value.producer() if value is not None else None
            if node is None or node.op_type != op_type:
                return False
            return all(test is None or test(input_at(node, position)) for position, test in deeper)

        return is_computed_so
