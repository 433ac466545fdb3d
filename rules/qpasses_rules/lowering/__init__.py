"""Each operator, defined once in terms of simpler ones. Targets compose these steps.

A lowering fires only on a node that the target objects to, and the first that applies wins.
So the tuples below hold the same rules, and differ only in which way down they try first.
"""

from qpasses.rewrite import Step, steps_in
from qpasses_rules.lowering import (
    attention,
    codebooks,
    decoder,
    embedding,
    functions,
    fusions,
    in_integers,
    in_qdq,
    normalization,
    packed,
    packed_rows,
    qlinear,
    quantizers,
    recurrent,
    spectra,
    sums,
)

_ONE_WAY = (
    quantizers.standardize_quantizer,
    *steps_in(quantizers, qlinear, packed, packed_rows, codebooks),
    *steps_in(recurrent, attention, decoder, embedding, normalization, fusions, spectra),
)


def preferring(*steps: Step) -> tuple[Step, ...]:
    """Every lowering, with these tried first."""
    # Calls are inlined first, so that the shapes of their results are known to the rest.
    ordered = (*steps_in(functions), *steps, *steps_in(in_integers, sums, in_qdq), *_ONE_WAY)
    return tuple(dict.fromkeys(ordered))


LOWERINGS = preferring()
"""Products keep their integer sums, and so their bits, wherever they can."""

QDQ_LOWERINGS = preferring(*steps_in(in_qdq))
"""Products become float operators on dequantized operands."""
