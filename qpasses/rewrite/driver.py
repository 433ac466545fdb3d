"""Apply a set of rules until none matches, visiting only nodes that could have changed."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable

import onnx_ir as ir

from qpasses.errors import QpassesError, RuleError
from qpasses.graph.operators import describe
from qpasses.rewrite.editor import Editor
from qpasses.rewrite.pattern import Matcher
from qpasses.rewrite.provenance import provenance
from qpasses.rewrite.steps import Rule, Step

_SPARE_GENERATIONS = 200


class Driver:
    def __init__(self, rules: Iterable[Rule]) -> None:
        self._by_operator: dict[tuple[str, str], list[Matcher]] = defaultdict(list)
        for rule in rules:
            for matcher in Matcher.all_for(rule):
                self._by_operator[matcher.operator].append(matcher)

    def run(self, editor: Editor) -> None:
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
            worklist.update(dict.fromkeys(editor.refresh(node)))
            if not self._rewrite(editor, node):
                continue
            recent.append(editor.step.name)
            if provenance(node).generation > limit:
                raise never_settles(recent)
            for nearby in reversed(editor.disturbed):
                if nearby not in worklist:
                    worklist[nearby] = None
                    worklist.move_to_end(nearby, last=False)
            editor.disturbed.clear()

    def _rewrite(self, editor: Editor, node: ir.Node) -> bool:
        for matcher in self._by_operator.get((node.domain, node.op_type), ()):
            rule = matcher.rule
            if rule.lowers and not editor.wants_lowered(node):
                continue
            try:
                found = matcher.match(editor.model, node)
                if found and _apply(editor, rule, node, *found):
                    return True
            except QpassesError:
                raise
            except Exception as error:
                raise crashed(rule, error, f" at {describe(node)}") from error
        return False


def _apply(
    editor: Editor, rule: Rule, root: ir.Node, arguments: dict[str, object], matched: list[ir.Node]
) -> bool:
    editor.step = rule
    return editor.rewrite(root, lambda b: rule.function(b, **arguments), matched)


def crashed(step: Step, error: Exception, where: str = "") -> RuleError:
    return RuleError(
        f"rule {step.name} failed{where}: {error!r}; pass --disable {step.name} to go on without it"
    )


def never_settles(names: Iterable[str]) -> RuleError:
    return RuleError(
        f"these rules keep undoing each other: {', '.join(sorted(set(names)))}; "
        "pass one of them to --disable"
    )
