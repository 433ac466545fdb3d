"""Repair what a popular tool writes wrongly, where the meaning is plain.

onnxruntime's quantizer writes per-channel QuantizeLinear and DequantizeLinear nodes at opsets 10
to 12, where they have no `axis`, so no runtime loads the model. onnxruntime's own versions of the
two operators mean the same and take an axis at any opset. The original runs with those, and the
opset upgrade turns them back into ONNX's.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace

import onnx

from qpasses.model.node_check import canonical_domain
from qpasses.model.protos import bodies
from qpasses.model.stored import ModelSource, StoredModel, read
from qpasses.ops import MICROSOFT

FIRST_OPSET_WITH_AXIS = 13
REPAIRED = "qpasses.repaired"
"""The key, in a node's metadata, that marks such a stand-in."""


def repaired(source: ModelSource) -> StoredModel:
    """Read the model as its writer meant it. Most models need no change."""
    stored = read(source)
    if next(_quantizers_with_early_axis(stored.proto), None) is None:
        return stored
    model = deepcopy(stored.proto)
    for node in _quantizers_with_early_axis(model):
        node.domain = MICROSOFT
        node.metadata_props.add(key=REPAIRED)
    if all(imported.domain != MICROSOFT for imported in model.opset_import):
        model.opset_import.add(domain=MICROSOFT, version=1)
    return replace(stored, proto=model)


def _quantizers_with_early_axis(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    opsets = {
        canonical_domain(imported.domain): imported.version for imported in model.opset_import
    }
    if opsets.get("", FIRST_OPSET_WITH_AXIS) >= FIRST_OPSET_WITH_AXIS:
        return
    for node in (node for body in bodies(model.graph) for node in body.node):
        is_quantizer = node.op_type in ("QuantizeLinear", "DequantizeLinear")
        has_axis = is_quantizer and any(stated.name == "axis" for stated in node.attribute)
        if has_axis and not canonical_domain(node.domain):
            yield node
