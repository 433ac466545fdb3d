"""Apply a set of rules until none matches, visiting only nodes that could have changed."""

from __future__ import annotations

import inspect
import traceback
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence, Set

import onnx_ir as ir

from qpasses.base.errors import QpassesError, RuleError
from qpasses.graph.operators import describe
from qpasses.rewrite.accounting import accounting_for
from qpasses.rewrite.builder import Builder
from qpasses.rewrite.editor import Editor
from qpasses.rewrite.matching import Match
from qpasses.rewrite.pattern import Matcher, bound_values, matched_nodes
from qpasses.rewrite.provenance import provenance
from qpasses.rewrite.steps import Pass, Replacement, Rule, Step, mistake

_SPARE_GENERATIONS = 200
_INDEXED_INPUTS = 2


class Driver:
    def __init__(self, matchers: Iterable[Matcher]) -> None:
        self._by_operator: dict[tuple[str, str], list[Matcher]] = defaultdict(list)
        self._by_sources: dict[Hashable, list[Matcher]] = {}
        for matcher in matchers:
            self._by_operator[matcher.operator].append(matcher)

    def run(self, editor: Editor, idle: Set[Step]) -> None:
        """Rewrite to a fixed point. The `idle` rules match nowhere until something changes."""
        worklist = OrderedDict.fromkeys(editor.nodes())
        # A rule may carry a node the whole length of the graph; a longer line of descent is a loop.
        oldest = max((provenance(node).generation for node in worklist), default=0)
        limit = oldest + 2 * len(worklist) + _SPARE_GENERATIONS
        recent: deque[str] = deque(maxlen=_SPARE_GENERATIONS // 4)
        editor.disturbed.clear()
        while worklist:
            node, _ = worklist.popitem(last=False)
            if node.graph is None:
                continue
            for user in editor.refresh(node):
                worklist[user] = None
            if not self._rewrite(editor, node, idle):
                continue
            idle = frozenset()
            recent.append(editor.step.name)
            if provenance(node).generation > limit:
                raise never_settles(recent)
            for nearby in reversed(editor.disturbed):
                if nearby not in worklist:
                    worklist[nearby] = None
                    worklist.move_to_end(nearby, last=False)
            editor.disturbed.clear()

    def _candidates(self, node: ir.Node) -> list[Matcher]:
        """Give the matchers for this operator that suit the operators before it."""
        if not (matchers := self._by_operator.get(operator := (node.domain, node.op_type))):
            return []
        producers = [value.producer() if value else None for value in node.inputs[:_INDEXED_INPUTS]]
        sources = [None if producer is None else producer.op_type for producer in producers]
        if (key := (operator, *sources)) not in self._by_sources:
            self._by_sources[key] = [matcher for matcher in matchers if matcher.suits(sources)]
        return self._by_sources[key]

    def _rewrite(self, editor: Editor, node: ir.Node, idle: Set[Step]) -> bool:
        for matcher in self._candidates(node):
            rule = matcher.rule
            if rule in idle or (rule.lowers and not editor.wants_lowered(node)):
                continue
            try:
                if any(_apply(editor, rule, node, match) for match in matcher.matches(node)):
                    return True
            except QpassesError:
                raise
            except Exception as error:
                raise crashed(rule, error, f" at {describe(node)}") from error
        return False


def _apply(editor: Editor, rule: Rule, root: ir.Node, match: Match) -> bool:
    editor.step = rule
    matched = matched_nodes(match)

    def build(b: Builder) -> Replacement:
        with accounting_for(matched, list(bound_values(match.arguments))):
            replacement = rule.function(b, **match.arguments)
        if not isinstance(replacement, ir.Value | Sequence):
            kind = "nothing" if replacement is None else f"a {type(replacement).__name__}"
            raise mistake(
                rule.function,
                f"rule {rule.name} returned {kind} at {describe(root)}; "
                "return the new value, or decline with require()",
            )
        return replacement

    return editor.rewrite(root, build, matched)


def crashed(step: Step, error: Exception, where: str = "") -> RuleError:
    """Make the error for an exception in a step, with the line of its file that raised it."""
    assert isinstance(step, Rule | Pass)
    file = inspect.unwrap(step.function).__code__.co_filename
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file
    ]
    place = f"{file}:{frames[-1].lineno}: " if frames else ""
    return RuleError(
        f"{place}rule {step.name} failed{where}: {error!r}; "
        f"pass --disable {step.name} to go on without it"
    )


def never_settles(names: Iterable[str]) -> RuleError:
    return RuleError(
        f"these rules keep undoing each other: {', '.join(sorted(set(names)))}; "
        "pass one of them to --disable"
    )
