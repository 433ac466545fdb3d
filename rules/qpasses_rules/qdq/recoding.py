"""Rebuild a region on other codes that stand for the same numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType, Node, Value

from qpasses.graph.operators import operator
from qpasses.graph.quantization import DEQUANTIZE, QUANTIZE
from qpasses.rewrite import Array, Builder, Const, Editor, QuantParams, known, require
from qpasses_rules.qdq.regions import Region, ties
from qpasses_rules.qdq.zero_points import default_zero_point

_TAKE_ANY_PAIR = frozenset({"ConvInteger", "MatMulInteger"})


class Conversion(NamedTuple):
    codes: Callable[[Array], Array]
    """For constant codes and zero points alike."""
    scale: Callable[[Array], Array] | None = None
    """For the scales of quantizers, which must then be constant."""
    bridge: Callable[[Builder, Value], Value] | None = None
    """Nodes that convert either way. With them a region can change and its border stay."""


def node_order(editor: Editor) -> dict[Node, int]:
    return {node: position for position, node in enumerate(editor.nodes())}


def recode(editor: Editor, region: Region, order: Mapping[Node, int], convert: Conversion) -> bool:
    """Do it in one rewrite, or not at all. The new codes get new names.

    A node that is not in `order` was built since that was taken, and its region waits a round.
    """
    if not all(node in order for node in region.ties):
        return False
    members = sorted(region.ties, key=order.__getitem__)
    return editor.rewrite(members[-1], partial(_rebuild, region, members, convert), members)


def _rebuild(
    region: Region, members: Sequence[Node], convert: Conversion, b: Builder
) -> Sequence[Value | None]:
    copy = _Copy(b, region, convert)
    for node in members:
        copy.add(node)
    return [b.other_replacements.pop(value, None) for value in b.root.outputs]


@dataclass
class _Copy:
    b: Builder
    region: Region
    convert: Conversion
    converted: dict[Value, Value] = field(default_factory=dict)

    def add(self, node: Node) -> None:
        inputs = self._inputs(node)
        require(_has_kernel(node, inputs), "int8 x uint8 has no kernel")
        attributes = (
            {**node.attributes, "output_dtype": None}
            if operator(node) in QUANTIZE
            else node.attributes
        )
        results = self.b.multi(operator(node), len(node.outputs), *inputs, **attributes)
        own_results = any(tie.results for tie in self.region.ties[node])
        for old, new in zip(node.outputs, results, strict=True):
            if own_results and old in self.region.values:
                self.converted[old] = new
                if old in self.region.border:
                    self.b.also_replace(old, self._bridged(new))
            elif old.name:
                self.b.also_replace(old, new)

    def _inputs(self, node: Node) -> list[Value | None]:
        inputs = dict(enumerate(node.inputs))
        if self.convert.scale and operator(node) in QUANTIZE + DEQUANTIZE:
            scale = np.asarray(QuantParams.of(node).constant_scale)
            inputs[1] = self.b.constant(self.convert.scale(scale))
        for tie in self.region.ties[node]:
            for position in (*tie.codes, *tie.zero_points):
                if (value := inputs.get(position)) is not None:
                    inputs[position] = self._converted(value)
                elif position in tie.zero_points:
                    implied = default_zero_point(node, self.region.dtype)
                    inputs[position] = self.b.constant(self.convert.codes(implied))
        return [inputs.get(position) for position in range(max(inputs) + 1)]

    def _converted(self, value: Value) -> Value:
        """A large constant that others read too is bridged, so as not to be stored twice."""
        if value not in self.converted:
            constant = None if value in self.region.border else Const.of(value)
            self.converted[value] = (
                self.b.constant(self.convert.codes(constant.array))
                if constant
                else self._bridged(value)
            )
        return self.converted[value]

    def _bridged(self, value: Value) -> Value:
        bridge = known(
            self.convert.bridge, "something outside the region reads or writes its codes"
        )
        return bridge(self.b, value)


def _has_kernel(node: Node, inputs: Sequence[Value | None]) -> bool:
    operands = [inputs[tie.codes[0]] for tie in ties(node) if tie.codes]
    types = [value.dtype for value in operands if value is not None]
    return node.op_type in _TAKE_ANY_PAIR or types != [DataType.INT8, DataType.UINT8]
