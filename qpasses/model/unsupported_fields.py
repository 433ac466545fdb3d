"""Carry through onnx-ir what it cannot hold: sparse tensors, map types and binary strings.

Each travels encoded in something that it can hold, under a mark that no model contains.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
from onnx import AttributeProto, SparseTensorProto, TensorProto

from qpasses.model.protos import Body, bodies

_MARK = f"qpasses.{os.urandom(8).hex()}"


def stow(body: Body) -> None:
    """Hide what the body itself holds; not what its subgraphs do."""
    for declared in _declarations(body):
        if _has_map(declared.type):
            # No operator takes such a type, so inference concludes nothing from it.
            hidden = onnx.TypeProto(denotation=_MARK + declared.type.SerializeToString().hex())
            innermost = hidden.sequence_type.elem_type.sequence_type.elem_type
            innermost.tensor_type.elem_type = TensorProto.STRING
            declared.type.CopyFrom(hidden)
    for node in body.node[:]:
        for stated in filter(_is_beyond_the_ir, node.attribute[:]):
            encoded = stated.SerializeToString().hex()
            stated.CopyFrom(onnx.helper.make_attribute(stated.name, encoded, doc_string=_MARK))
    if isinstance(body, onnx.GraphProto):
        for sparse in body.sparse_initializer:
            values = sparse.values
            stub = body.initializer.add(name=values.name, data_type=values.data_type)
            stub.dims.extend(sparse.dims)
            stub.data_location = TensorProto.EXTERNAL
            stub.metadata_props.add(key=_MARK, value=sparse.SerializeToString().hex())
        body.ClearField("sparse_initializer")


def unstow(model: onnx.ModelProto) -> None:
    if _MARK.encode() not in model.SerializeToString():
        return
    for body in bodies(model.graph, *model.functions):
        for declared in _declarations(body):
            if (hidden := declared.type.denotation).startswith(_MARK):
                declared.type.ParseFromString(bytes.fromhex(hidden.removeprefix(_MARK)))
        for stated in (stated for node in body.node for stated in node.attribute):
            if stated.doc_string == _MARK:
                stated.ParseFromString(bytes.fromhex(stated.s.decode()))
            elif sparse := _sparse_in(stated.t):
                stated.CopyFrom(onnx.helper.make_attribute("sparse_value", sparse))
        if isinstance(body, onnx.GraphProto):
            for position in reversed(range(len(body.initializer))):
                if sparse := _sparse_in(body.initializer[position]):
                    body.sparse_initializer.insert(0, sparse)
                    del body.initializer[position]


def is_sparse(tensor: ir.TensorProtocol) -> bool:
    return _MARK in tensor.metadata_props


def densified_on_demand(stub: ir.TensorProtocol) -> ir.LazyTensor:
    """Make a sparse initializer read like any other constant."""

    def dense() -> ir.TensorProtocol:
        sparse = SparseTensorProto.FromString(bytes.fromhex(stub.metadata_props[_MARK]))
        values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        array = np.zeros(sparse.dims, values.dtype)
        if indices.ndim == 1:
            array.flat[indices] = values
        else:
            array[tuple(indices.T)] = values
        return ir.Tensor(array, stub.dtype)

    shape = ir.Shape(stub.shape.numpy())
    return ir.LazyTensor(
        dense, stub.dtype, shape, name=stub.name, metadata_props=dict(stub.metadata_props)
    )


def _sparse_in(stub: TensorProto) -> SparseTensorProto | None:
    for entry in stub.metadata_props:
        if entry.key == _MARK:
            sparse = SparseTensorProto.FromString(bytes.fromhex(entry.value))
            sparse.values.name = stub.name
            return sparse
    return None


def _declarations(body: Body) -> Iterator[onnx.ValueInfoProto]:
    yield from body.value_info
    if isinstance(body, onnx.GraphProto):
        yield from (*body.input, *body.output)


def _has_map(declared: onnx.TypeProto) -> bool:
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _has_map(getattr(declared, kind).elem_type)
    return declared.HasField("map_type")


def _is_beyond_the_ir(stated: AttributeProto) -> bool:
    match stated.type:
        case AttributeProto.INT | AttributeProto.INTS:
            return False
        case AttributeProto.STRING | AttributeProto.STRINGS:
            texts = (stated.s, *stated.strings)
            return any(text.decode(errors="replace").encode() != text for text in texts)
        case AttributeProto.TYPE_PROTO | AttributeProto.TYPE_PROTOS:
            return any(map(_has_map, (stated.tp, *stated.type_protos)))
    return stated.HasField("sparse_tensor") or bool(stated.sparse_tensors)
