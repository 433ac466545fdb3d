"""What the targets that name a runtime have in common."""

from collections.abc import Sequence

from qpasses.rewrite import Objection, Step, Target
from qpasses_rules.lowering import LOWERINGS
from qpasses_rules.lowering.imports import drop_unused_imports
from qpasses_rules.simplify import CLEAN_UP
from qpasses_rules.targets.shared.objections import without


def runtime_target(
    name: str,
    summary: str,
    *,
    objections: Sequence[Objection],
    first: Sequence[Step],
    last: Sequence[Step] = (),
    lowerings: Sequence[Step] = LOWERINGS,
    advice: str = Target.advice,
) -> Target:
    """Clean up, which settles some objections, and then lower what still draws one.

    The steps in `first` are tried before the general lowerings, and those in `last` after.
    """
    stages = [(*CLEAN_UP, *first), (*first, *lowerings, *last, *CLEAN_UP, drop_unused_imports)]
    return Target(name, summary, stages, objections, advice=advice)


def lacks(operators: str) -> Objection:
    return without(*operators.split(), reason="is an operator that the runtime lacks")
