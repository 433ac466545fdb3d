"""Value numbering across both models: values with one number are computed in one way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import cache
from itertools import starmap, zip_longest
from operator import eq
from pathlib import Path

import onnx

from qpasses.graph.operators import COMMUTATIVE
from qpasses.runtime import tensors
from qpasses.runtime.program import Node, Program, domain_of, once_per_node

_HEAD_BYTES = 1024
_MAX_LOOKALIKES = 4
"""Further constants that begin alike are hashed, so that none is compared with all the rest."""


class Numbering:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._constants: dict[int, tuple[onnx.TensorProto, int]] = {}
        self._lookalikes: dict[Hashable, list[tuple[onnx.TensorProto, Path]]] = defaultdict(list)
        """Distinct constants, by their type, shape and first bytes."""

    def of(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def constants(self, program: Program) -> dict[str, int]:
        used = program.constants.keys() & {*program.readers, *program.outputs}
        sparse = {name: self.of(one.SerializeToString()) for name, one in program.sparse.items()}
        return sparse | {name: self._constant(program.constants[name], program) for name in used}

    def everything(self, program: Program, aliases: Mapping[str, str | int]) -> dict[str, int]:
        """Number all of a program's values. An alias gets another's number, or the one given."""
        numbers = self.constants(program)
        for name in (*program.leaves(program.nodes), *program.outputs):
            if name not in program.producers and name not in program.static:
                alias = aliases.get(name)
                numbers[name] = alias if isinstance(alias, int) else self.of(object())
        for node in program.nodes:
            numbers |= self.results(node, program, numbers)
            for name in filter(aliases.__contains__, node.writes):
                alias = aliases[name]
                numbers[name] = (
                    alias if isinstance(alias, int) else numbers.get(alias, numbers[name])
                )
        return numbers

    def results(self, node: Node, program: Program, known: dict[str, int]) -> dict[str, int]:
        """The numbers of the node's outputs; none if something it reads has no number."""
        if not all(name in known for name in node.reads):
            return {}
        if node.op == "Identity" and not node.proto.domain:
            return {node.writes[0]: known[node.inputs[0]]}
        operands = [known.get(name) for name in node.inputs]
        while operands and operands[-1] is None:
            operands.pop()
        if node.op in COMMUTATIVE and not node.proto.domain:
            operands.sort(key=str)
        captured = tuple((name, known[name]) for name in node.reads) if node.bodies else ()
        # How many outputs there are can change what they hold, as with Split.
        key = self.of(
            (_whole_operation(node, program), tuple(operands), captured, len(node.proto.output))
        )
        return {name: self.of((key, at)) for at, name in enumerate(node.proto.output) if name}

    def _constant(self, tensor: onnx.TensorProto, program: Program) -> int:
        """Subgraphs share the constants around them, which are read only once."""
        if id(tensor) not in self._constants:
            self._constants[id(tensor)] = tensor, self.of(self._identity(tensor, program.folder))
        return self._constants[id(tensor)][1]

    def _identity(self, tensor: onnx.TensorProto, folder: Path) -> Hashable:
        """Give what only equal constants share. Comparing weights is quicker than hashing them."""
        head = next(tensors.chunks(tensor, folder, _HEAD_BYTES), b"")
        key = tensor.data_type, tuple(tensor.dims), head
        if len(head) < _HEAD_BYTES:
            return key
        earlier = self._lookalikes[key]
        for at, other in enumerate(earlier):
            pairs = zip_longest(tensors.chunks(tensor, folder), tensors.chunks(*other))
            if all(starmap(eq, pairs)):
                return key, at
        if len(earlier) == _MAX_LOOKALIKES:
            return tensors.fingerprint(tensor, folder)
        earlier.append((tensor, folder))
        return key, len(earlier) - 1


def operation(node: Node, program: Program, bodies: bool = True) -> Hashable:
    """What the node does to its inputs."""
    domain = domain_of(node.proto)
    attributes = frozenset(
        (one.name, _stated(one, program))
        for one in node.proto.attribute
        if bodies or one.name not in node.bodies
    )
    opset = program.opsets.get(domain, 1)
    # Apart from its bodies, an If or a Loop does the same at every opset.
    version = (opset if bodies else 0) if node.bodies else _definition(domain, node.op, opset)
    local = program.model.functions
    is_call = any((one.domain, one.name) == (node.proto.domain, node.op) for one in local)
    functions = (
        (node.proto.overload, *(one.SerializeToString() for one in local)) if is_call else ()
    )
    return domain, node.op, version, attributes, functions


_whole_operation = once_per_node(operation)


def _stated(attribute: onnx.AttributeProto, program: Program) -> Hashable:
    if attribute.HasField("t"):
        return tensors.fingerprint(attribute.t, program.folder)
    if attribute.HasField("g"):
        # Equal references to external data do not make equal weights.
        weights = any(one.external_data for one in attribute.g.initializer)
        nests = any(one.HasField("g") for node in attribute.g.node for one in node.attribute)
        return object() if weights or nests else attribute.g.SerializeToString()
    return repr(onnx.helper.get_attribute_value(attribute))


@cache
def _definition(domain: str, op_type: str, opset: int) -> int:
    """The opset in which the operator last changed."""
    if not onnx.defs.has(op_type, opset, domain):
        return opset
    return int(onnx.defs.get_schema(op_type, opset, domain).since_version)
