"""Decide which graphs of a folder are rewritten, and with which samples and flags."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from qpasses.base.errors import UsageError
from qpasses.base.options import Options
from qpasses.base.text import spelled_right
from qpasses.model.folders.folder import Folder
from qpasses.model.graph_check import check
from qpasses.model.protos import bodies
from qpasses.model.repair import repaired
from qpasses.model.specialize import specialize
from qpasses.model.stored import StoredModel
from qpasses.ops import lookup
from qpasses.runtime.copies import program_of
from qpasses.samples.given import GivenSamples

_Models = dict[Path, StoredModel]


def plan_for(
    command: str, folder: Folder, options: Options
) -> tuple[dict[Path, Options], list[str]]:
    """Choose the graphs to rewrite and the options of each; say what is left out, and why."""
    models = {graph: repaired(folder.path / graph) for graph in folder.graphs}
    for stored in models.values():
        check(stored)
    plan = _share_names(models, options)
    if options.last_token and (decoders := [g for g in models if _has_logits(models[g])]):
        plan = {graph: replace(own, last_token=graph in decoders) for graph, own in plan.items()}
    misfits = _share_samples(models, plan) if options.inputs else {}
    if len(misfits) == len(models):
        graph, misfit = next(iter(misfits.items()))
        raise UsageError(f"the samples fit no graph in {folder.path}; for {graph}, {misfit}")
    notes = {}
    if command == "quantize":
        notes = _not_to_quantize(models, misfits)
        plan = {graph: own for graph, own in plan.items() if graph not in notes}
    elif options.verify:
        notes = dict.fromkeys(misfits, "is validated on generated inputs: no sample fits it")
    for entry in folder.entries:
        if folder.is_link(entry) and (folder.path / entry).is_dir():
            notes[entry] = "is a link to a folder, and stays one: nothing in it is rewritten"
    return plan, [f"{entry.as_posix()} {note}." for entry, note in sorted(notes.items())]


def _not_to_quantize(models: _Models, misfits: dict[Path, UsageError]) -> dict[Path, str]:
    """Say which graphs are not to be quantized. Variants of a float graph are among them."""
    reasons = {graph: f"the samples do not fit it ({error})" for graph, error in misfits.items()}
    narrow = [graph for graph in models if graph not in misfits and _is_narrow(models[graph])]
    if len(narrow) + len(misfits) < len(models):
        reasons |= dict.fromkeys(narrow, "it is quantized or float16 already")
    return {graph: f"is copied as it is: {reason}" for graph, reason in reasons.items()}


def _has_logits(stored: StoredModel) -> bool:
    """Go by the name, since an encoder's result has the same three axes."""
    return any("logit" in output.name.lower() for output in stored.proto.graph.output)


def _share_samples(models: _Models, plan: dict[Path, Options]) -> dict[Path, UsageError]:
    """Give each graph in the plan its samples, or none; say why for those that get none."""
    misfits = {}
    for graph, options in plan.items():
        samples = (_own_samples(given, graph, list(models)) for given in options.inputs)
        plan[graph] = replace(options, inputs=[own for own in samples if own is not None])
        if misfit := _misfit(models[graph], plan[graph]):
            misfits[graph], plan[graph] = misfit, replace(options, inputs=())
    return misfits


def _share_names(models: _Models, options: Options) -> dict[Path, Options]:
    """Give each graph the flags that name a part of it. Each name must be in some graph."""
    shares: dict[Path, dict[str, Any]] = {graph: {} for graph in models}
    for option, (kind, names_in) in _NAMING.items():
        if not (given := getattr(options, option)):
            continue
        known = {graph: names_in(stored.proto.graph) for graph, stored in models.items()}
        for name in given:
            spelled_right(kind, name, sorted(set().union(*known.values())))
        for graph, names in known.items():
            own = [name for name in given if name in names]
            shares[graph][option] = own if isinstance(given, list) else {n: given[n] for n in own}
    return {graph: replace(options, **share) for graph, share in shares.items()}


_NAMING: dict[str, tuple[str, Callable[[onnx.GraphProto], set[str]]]] = {
    "input_shapes": ("input", lambda graph: {declared.name for declared in graph.input}),
    "dims": (
        "input dimension",
        lambda graph: {
            size.dim_param for x in graph.input for size in x.type.tensor_type.shape.dim
        },
    ),
    "outputs": ("value", lambda graph: {name for node in graph.node for name in node.output}),
    "keep": ("node", lambda graph: {node.name for body in bodies(graph) for node in body.node}),
}
"""The options that name parts of a graph: what they name, and the names that a graph has."""


def _own_samples(given: Any, graph: Path, graphs: list[Path]) -> Any:
    """Pick the graph's subfolder, if a folder of samples has one for any graph."""
    if not isinstance(given, str | os.PathLike):
        return given
    if (own := Path(given, graph.stem)).is_dir():
        return own
    is_divided = any(Path(given, other.stem).is_dir() for other in graphs)
    return None if is_divided and not any(Path(given).glob("*.np[yz]")) else given


def _misfit(stored: StoredModel, options: Options) -> UsageError | None:
    """Say why the first sample does not fit the model, if it does not."""
    program = program_of(specialize(stored, options))
    try:
        if next(iter(GivenSamples(options.inputs, program)), None) is None:
            return UsageError("none is in a subfolder of its name")
    except UsageError as error:
        return error
    return None


def _is_narrow(stored: StoredModel) -> bool:
    graphs = [body for body in bodies(stored.proto.graph) if isinstance(body, onnx.GraphProto)]
    types = {tensor.data_type for graph in graphs for tensor in graph.initializer}
    operators = {lookup(node.domain, node.op_type) for graph in graphs for node in graph.node}
    return onnx.TensorProto.FLOAT16 in types or any(operator.quantized for operator in operators)
