"""What the targets that name a runtime have in common."""

from collections.abc import Callable, Sequence

from onnx_ir import Model

from qpasses.rewrite import Objection, Step, Target
from qpasses_rules.lowering import LOWERINGS
from qpasses_rules.lowering.definitions import expand_by_definition
from qpasses_rules.lowering.imports import drop_unused_imports
from qpasses_rules.simplify import CLEAN_UP
from qpasses_rules.targets.shared.barriers import block_fusion
from qpasses_rules.targets.shared.objections import without

FALLBACKS = (expand_by_definition, block_fusion)
"""The forms that fit nearly any node."""


def runtime_target(
    name: str,
    summary: str,
    *,
    objections: Sequence[Objection],
    first: Sequence[Step],
    last: Sequence[Step] = (),
    lowerings: Sequence[Step] = LOWERINGS,
    advice: str = Target.advice,
    runtime: str | None = None,
    declare: Callable[[Model], None] | None = None,
) -> Target:
    """Clean up, which settles some objections, and then lower what still draws one.

    The steps in `first` are tried before the general lowerings, and those in `last` after.
    """
    lowering = (*first, *lowerings, *last, expand_by_definition)
    stages = [(*CLEAN_UP, *first), (*lowering, *CLEAN_UP, drop_unused_imports)]
    fallbacks = FALLBACKS if runtime else ()
    return Target(
        name,
        summary,
        stages,
        objections,
        advice=advice,
        runtime=runtime,
        fallbacks=fallbacks,
        declare=declare,
    )


def lacks(operators: str) -> Objection:
    return without(*operators.split(), reason="is an operator that the runtime lacks")
