"""The examples that `qpasses rules NAME` shows, taken from the tested cases."""

from __future__ import annotations

import json
from collections.abc import Sequence

from qpasses.graph.text import node_lines
from qpasses.model.normalize import to_ir
from qpasses.model.stored import read
from qpasses.report.catalogue import Example
from qpasses.testing.cases import Case


def examples_json(cases: Sequence[Case]) -> str:
    """The text of an `examples.json`: each rule's first case that fires, and all its refusals."""
    examples: dict[str, Example] = {}
    for case in cases:
        if case.after is not None and case.rule not in examples:
            refusals = (one.refusal for one in cases if one.rule == case.rule and one.refusal)
            examples[case.rule] = {
                "before": node_lines(to_ir(read(case.model())).graph),
                "after": case.after.splitlines(),
                "declines": list(dict.fromkeys(refusals)),
            }
    return json.dumps(examples, indent=1, sort_keys=True) + "\n"
