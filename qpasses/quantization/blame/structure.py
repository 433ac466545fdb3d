"""What the shape of the two graphs says about which values match, whatever their names."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from qpasses.quantization.blame.layers import (
    CONVERSIONS,
    finishes_layer,
    is_layer,
    layer_results,
    operands_of,
)
from qpasses.runtime.program import Node, Program
from qpasses.validation.alignment.numbering import Numbering, operation

_CLAMPS = frozenset({"Clip", "Relu"})


class Structure:
    def __init__(self, reference: Program, candidate: Program) -> None:
        self._reference, self._candidate = reference, candidate
        numbering = Numbering()
        self._theirs, self._ours = (numbering.everything(p, {}) for p in (reference, candidate))

    def equal_node(self, node: Node, same: Mapping[str, str]) -> Node | None:
        """Find the reference's node that does the same to the same values.

        `same` has the reference's name for each operand that is not static.
        """
        reference, candidate = self._reference, self._candidate

        def is_equal(name: str, other: str) -> bool:
            if name in candidate.static and other in reference.static:
                return self._ours[name] == self._theirs[other]
            return same.get(name) == other or name == other == ""

        for other in reference.readers.get(next(iter(same.values()), ""), ()):
            if _form(other, reference) == _form(node, candidate) and all(
                map(is_equal, node.inputs, other.inputs)
            ):
                captured = zip(node.reads, other.reads, strict=False) if node.bodies else ()
                if all(is_equal(*names) for names in captured):
                    return other
        return None

    def expected(self, piece: Sequence[Node], matched: Mapping[str, str], name: str) -> list[str]:
        """Name the reference's values that the same steps lead to from the piece's inputs."""
        reached = {operand: [other] for operand, other in matched.items()}
        for node in piece:
            operands = operands_of(node, self._candidate)
            sources = [source for operand in operands for source in reached.get(operand, ())]
            readers = [
                reader for source in sources for reader in self._reference.readers.get(source, ())
            ]
            for at, result in enumerate(node.writes):
                reached[result] = list(dict.fromkeys(self._step(node, at, sources, readers)))
        return reached[name]

    def _step(self, node: Node, at: int, sources: list[str], readers: list[Node]) -> list[str]:
        reference = self._reference
        if is_layer(node):
            found = [
                name
                for other in filter(is_layer, readers)
                for name in layer_results(other, reference)[::-1]
            ]
        else:
            alike = (other for other in readers if node.op in (other.op, f"QLinear{other.op}"))
            found = [result for other in alike for result in other.writes[at : at + 1]]
        if node.op in CONVERSIONS or finishes_layer(node, self._candidate):
            found = [*sources, *found]
        if node.definition.result_parameters:  # A quantizer's range can do the work of a Relu.
            after = (other for name in found for other in reference.readers.get(name, ()))
            found = [*found, *(other.writes[0] for other in after if other.op in _CLAMPS)]
        return found


def _form(node: Node, program: Program) -> Hashable:
    return operation(node, program), len(node.inputs), tuple(map(bool, node.proto.output))
