"""Reject a node that lacks what its operator requires, so that no rule has to ask.

More lenient than onnx.checker, which rejects models that onnxruntime saves and runs: unknown
operators and unknown attributes pass.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto

from qpasses.ops import Operator, lookup

_TYPES = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    list: AttributeProto.INTS,
}
_ATTRIBUTE_TYPES = frozenset(AttributeProto.AttributeType.values()) - {AttributeProto.UNDEFINED}
_UNBOUNDED = range(1, 2**31)


@dataclass(frozen=True)
class Form:
    inputs: str
    """A letter for each: x if required, ? if optional, * for one or more."""
    required: Mapping[str, int] = field(default_factory=dict)
    """Attributes and their types."""
    optional: Mapping[str, int] = field(default_factory=dict)
    outputs: range = _UNBOUNDED
    may_grow: bool = True
    """onnxruntime adds inputs to its operators without raising their version."""


def faults(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Iterator[str]:
    domain, op_type = canonical_domain(node.domain), node.op_type
    if not (op_type and type(op_type) is type(domain) is type(node.name) is str):
        yield "has no operator, or a name that is not UTF-8"
    if not domain and domain not in opsets:
        yield "needs an opset, and the model imports none"
    form = _form(domain, op_type, opsets.get(domain, 1)) or described_form(lookup(domain, op_type))
    if attributes := node.attribute:
        yield from _attribute_faults(node, form)
        if form and not domain:
            yield from _attributes_of_other_opsets(node, form, opsets.get(domain, 1))
    if form is None:
        return
    yield from _input_faults(node.input[:], form)
    if (count := len(node.output)) not in form.outputs:
        yield f"has {count} outputs"
    if form.required:
        for name in sorted(form.required.keys() - {stated.name for stated in attributes}):
            yield f"lacks the attribute {name!r}"
    if op_type == "Constant" and len(attributes) != 1:
        yield f"has {len(attributes)} values, not one"


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _input_faults(names: list[str], form: Form) -> Iterator[str]:
    letters = form.inputs
    if letters.endswith("*"):
        letters = letters[:-1].ljust(max(len(names), len(letters)), "x")
    if len(names) > len(letters) and not form.may_grow:
        yield f"has {len(names)} inputs, and takes at most {len(letters)}"
    if len(names) < (least := len(letters.rstrip("?"))):
        yield f"has {len(names)} inputs, and needs {least}"
    if "" in names:
        for position, (letter, name) in enumerate(zip(letters, names, strict=False)):
            if letter == "x" and not name:
                yield f"leaves input {position} blank, which it needs"


def _attribute_faults(node: onnx.NodeProto, form: Form | None) -> Iterator[str]:
    seen = set()
    for stated in node.attribute:
        name, kind = stated.name, stated.type
        if name in seen:
            yield f"has the attribute {name!r} twice"
        seen.add(name)
        if kind not in _ATTRIBUTE_TYPES or not (name and isinstance(name, str)):
            yield f"has an attribute {name!r} with no type or no name"
        if form and kind != (expected := form.required.get(name) or form.optional.get(name, kind)):
            spell = AttributeProto.AttributeType.Name
            yield f"gives {name!r} as {spell(kind).lower()}, not {spell(expected).lower()}"


def _attributes_of_other_opsets(node: onnx.NodeProto, form: Form, opset: int) -> Iterator[str]:
    """Name the attributes of other opsets, which quantizers leave when they get one wrong."""
    for stated in node.attribute:
        if (name := stated.name) not in form.optional and name not in form.required:
            versions = range(1, onnx.defs.onnx_opset_version() + 1)
            others = (_form("", node.op_type, version) for version in versions)
            if any(other and name in {*other.required, *other.optional} for other in others):
                is_repairable = name == "axis" and node.op_type.endswith("uantizeLinear")
                advice = "; `qpasses optimize` repairs that" if is_repairable else ""
                yield f"has the attribute {name!r}, which it does not take at opset {opset}{advice}"


@cache
def _form(domain: str, op_type: str, opset: int) -> Form | None:
    if not onnx.defs.has(op_type, domain):
        return None
    if onnx.defs.has(op_type, opset, domain):
        return _from_schema(onnx.defs.get_schema(op_type, opset, domain))
    # onnxruntime writes LayerNormalization and others at opsets from before ONNX had them.
    return _from_schema(onnx.defs.get_schema(op_type, domain))


@cache
def described_form(operator: Operator) -> Form | None:
    if not operator.inputs:
        return None
    letters = "".join(name[-1] if name[-1] in "?*" else "x" for name in operator.inputs.split())
    required = {k: _TYPES[v] for k, v in operator.attributes.items() if isinstance(v, type)}
    optional = {k: _TYPES[type(v)] for k, v in operator.defaults.items() if v is not None}
    least = 0 if operator.name.endswith("LSTM") else 1  # Each of its outputs is optional.
    return Form(letters, required, optional, outputs=range(least, 2**31))


def _from_schema(schema: Any) -> Form:
    """Make a form of an OpSchema, typed Any as its stubs lack the members of its enums."""
    letters = {"Single": "x", "Optional": "?", "Variadic": "*"}
    inputs = "".join(letters[formal.option.name] for formal in schema.inputs)
    if schema.name in ("Loop", "SequenceMap"):  # Their last input may come zero times.
        inputs = inputs[:-1]
    attributes = schema.attributes.items()
    return Form(
        inputs,
        required={name: attr.type.value for name, attr in attributes if attr.required},
        optional={name: attr.type.value for name, attr in attributes if not attr.required},
        outputs=range(schema.min_output, schema.max_output + 1),
        may_grow=len(inputs) < len(schema.inputs),
    )
