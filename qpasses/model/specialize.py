"""Narrow a model's interface on request: pin sizes, freeze defaults, cut it down to some values.

The result is the model that a run then optimizes, and validates against.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace

import onnx
import onnx_ir as ir

from qpasses.base.errors import UsageError
from qpasses.base.options import Options
from qpasses.base.text import spelled_right
from qpasses.graph.inference.engine import Inference
from qpasses.graph.sizes import PLACEHOLDERS, dims
from qpasses.graph.structure import defined_in, graphs, walk
from qpasses.model.interface import inferred_view
from qpasses.model.last_token import keep_last_token
from qpasses.model.normalize import FIRST_IR_WITH_OVERRIDES, to_ir
from qpasses.model.stored import StoredModel

_LEAVE = -1
"""In an input shape, a size that stays as the model declares it."""


def specialize(stored: StoredModel, options: Options) -> StoredModel:
    if _changes_shapes(options) or options.freeze_initializers:
        stored = _narrowed(stored, options)
    return keep_last_token(stored) if options.last_token else stored


def _narrowed(stored: StoredModel, options: Options) -> StoredModel:
    special = replace(stored, proto=deepcopy(stored.proto))
    graph = special.proto.graph
    if options.freeze_initializers:
        _freeze(special.proto)
    if options.outputs:
        _cut(special, options.outputs)
    sizes = _pin_inputs(graph, options.input_shapes, options.dims)
    for declared in (*graph.input, *graph.output):
        for size in declared.type.tensor_type.shape.dim:
            if size.dim_param in sizes:
                size.dim_value = sizes[size.dim_param]
    return special


def declare_outputs(model: ir.Model, options: Options) -> None:
    """State in the outputs of a specialized model the sizes that have become static."""
    if not _changes_shapes(options):
        return
    with inferred_view(model, Inference()):
        inferred = [dims(value) for value in model.graph.outputs]
    for value, found in zip(model.graph.outputs, inferred, strict=True):
        if found is not None and isinstance(value.type, ir.TensorType):
            fits = value.shape is not None and len(value.shape) == len(found)
            declared = value.shape if value.shape is not None and fits else [None] * len(found)
            pairs = zip(found, declared, strict=True)
            value.shape = ir.Shape(size if isinstance(size, int) else old for size, old in pairs)


def _changes_shapes(options: Options) -> bool:
    return bool(options.input_shapes or options.dims or options.outputs)


def _freeze(model: onnx.ModelProto) -> None:
    defaults = {tensor.name for tensor in model.graph.initializer}
    fed = [declared for declared in model.graph.input if declared.name not in defaults]
    del model.graph.input[:]
    model.graph.input.extend(fed)
    model.ir_version = max(model.ir_version, FIRST_IR_WITH_OVERRIDES)


def _pin_inputs(
    graph: onnx.GraphProto, shapes: Mapping[str, Sequence[int]], named: Mapping[str, int]
) -> dict[str, int]:
    """Give inputs the shapes asked for; return the size of each named dimension now pinned."""
    inputs = {declared.name: declared for declared in graph.input}
    names = {size.dim_param for x in graph.input for size in x.type.tensor_type.shape.dim}
    stated = {}
    for name, size in named.items():
        if size < 0:
            raise UsageError(f"--dim {name}: {size} is not a size")
        stated[spelled_right("input dimension", name, sorted(names - PLACEHOLDERS))] = size
    implied: dict[str, set[int]] = {}
    for name, shape in shapes.items():
        for symbol, size in _pin_input(inputs[spelled_right("input", name, inputs)], shape, stated):
            implied.setdefault(symbol, set()).add(size)
    # Exporters give one name to unrelated sizes. Such a name says nothing of the other axes.
    return stated | {symbol: min(sizes) for symbol, sizes in implied.items() if len(sizes) == 1}


def _pin_input(
    declared: onnx.ValueInfoProto, shape: Sequence[int], stated: Mapping[str, int]
) -> list[tuple[str, int]]:
    """Give an input this shape; list the named dimensions that it had, with their sizes."""
    flag = f"--input-shape {declared.name}"
    if not declared.type.HasField("tensor_type"):
        raise UsageError(f"{flag}: the input is not a tensor")
    tensor, named = declared.type.tensor_type, []
    if not tensor.HasField("shape"):
        tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in shape)
    if len(tensor.shape.dim) != len(shape):
        raise UsageError(f"{flag}: the input has {len(tensor.shape.dim)} axes, not {len(shape)}")
    for axis, (old, size) in enumerate(zip(tensor.shape.dim, shape, strict=True)):
        if size == _LEAVE:
            continue
        if size < 0:
            raise UsageError(f"{flag}: {size} is not a size; {_LEAVE} leaves an axis as it is")
        if old.HasField("dim_value") and old.dim_value not in (size, _LEAVE):
            raise UsageError(f"{flag}: axis {axis} is fixed at {old.dim_value}, not {size}")
        if stated.get(old.dim_param, size) != size:
            raise UsageError(
                f"{flag}: axis {axis} is {old.dim_param!r}, which is also pinned to "
                f"{stated[old.dim_param]}; give it one size"
            )
        if old.dim_param not in PLACEHOLDERS:
            named.append((old.dim_param, size))
        old.dim_value = size
    return named


def _cut(stored: StoredModel, names: Sequence[str]) -> None:
    """Make these values the outputs, and drop the nodes that they do not need."""
    model, graph = to_ir(stored), stored.proto.graph
    Inference().infer_model(model)
    declared = {info.name: info for info in (*graph.input, *graph.output)}
    wanted = [_main_value(model, name) for name in dict.fromkeys(names)]
    outputs = [declared.get(value.name or "") or _declaration(value) for value in wanted]
    needed = {value.name for value in wanted}
    for node in reversed(model.graph):
        if any(value.name in needed for value in node.outputs):
            needed.update(value.name for inner in walk([node]) for value in inner.inputs if value)
    nodes = [node for node in graph.node if not needed.isdisjoint(node.output)]
    for field, items in (("node", nodes), ("output", outputs)):
        del getattr(graph, field)[:]
        getattr(graph, field).extend(items)


def _main_value(model: ir.Model, name: str) -> ir.Value:
    main, *nested = (
        {value.name: value for value in defined_in(graph) if value.name}
        for graph in graphs(model.graph)
    )
    if name not in main and any(name in values for values in nested):
        raise UsageError(f"--outputs: {name!r} is inside an If, Loop or Scan; name a value outside")
    return main[spelled_right("value", name, main)]


def _declaration(value: ir.Value) -> onnx.ValueInfoProto:
    if value.type is None:
        raise UsageError(
            f"--outputs: the type of {value.name!r} is unknown; state it in the model's value_info"
        )
    found = dims(value)
    shape = None if found is None else ir.Shape(n if isinstance(n, int) else None for n in found)
    return ir.serde.serialize_value(ir.Value(name=value.name, type=value.type, shape=shape))
