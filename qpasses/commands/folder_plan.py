"""Decide which graphs of a folder are rewritten, and with which samples and flags."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx

from qpasses.base.errors import UsageError
from qpasses.base.options import Options
from qpasses.base.text import spelled_right
from qpasses.model.folders import layouts
from qpasses.model.folders.folder import Folder
from qpasses.model.graph_check import check
from qpasses.model.protos import bodies
from qpasses.model.repair import repaired
from qpasses.model.specialize import specialize
from qpasses.model.stored import StoredModel
from qpasses.ops import lookup
from qpasses.runtime.copies import program_of
from qpasses.samples.given import GivenSamples
from qpasses.samples.recording import is_recording
from qpasses.samples.resolve import resolved, sessions_of

_Models = dict[Path, StoredModel]
_COPIED = "is copied as it is"


@dataclass
class FolderPlan:
    graphs: dict[Path, Options]
    """Those to rewrite."""
    left_out: list[Path] = field(default_factory=list)
    """Those that are not even copied."""
    misfits: dict[Path, UsageError] = field(default_factory=dict)
    """Why some have no samples."""
    notes: dict[Path, str] = field(default_factory=dict)

    @property
    def remarks(self) -> list[str]:
        return [f"{entry.as_posix()} {note}." for entry, note in sorted(self.notes.items())]

    def skip(self, graphs: Sequence[Path], note: str) -> None:
        for graph in graphs:
            self.graphs.pop(graph, None)
            self.notes[graph] = note


def plan_for(command: str, folder: Folder, options: Options, in_place: bool = False) -> FolderPlan:
    """Choose the graphs to work on and the options of each; say what is left out, and why."""
    pointers = [graph for graph in folder.graphs if layouts.is_lfs_pointer(folder.path / graph)]
    readable = [graph for graph in folder.graphs if graph not in pointers] or pointers
    models = {graph: repaired(folder.path / graph) for graph in readable}
    for stored in models.values():
        check(stored)
    plan = FolderPlan(_share_flags(models, options))
    skipped = "is not compared" if command == "compare" else _COPIED
    plan.skip(pointers, f"{skipped}: it is a Git LFS pointer, for `git lfs pull` to fill")
    plan.misfits = _share_samples(models, plan.graphs) if options.inputs else {}
    if len(plan.misfits) == len(models):
        graph, misfit = next(iter(plan.misfits.items()))
        raise UsageError(f"the samples fit no graph in {folder.path}; for {graph}, {misfit}")
    if command != "optimize" and any(map(is_recording, options.inputs)):
        used, unused = _by_use(models, options)
        plan.skip(unused, f"{skipped}: the recorded program never loaded it")
        if command == "quantize" and not in_place:
            plan.left_out = layouts.other_decoders(used, unused)
            plan.skip(plan.left_out, "is left out: the program loads another form of this decoder")
    if command == "quantize":
        _choose_to_quantize(plan, models)
    elif command == "optimize" and options.verify:
        note = "is validated on generated inputs: no sample fits it"
        plan.notes |= dict.fromkeys(plan.misfits, note)
    for entry in folder.entries:
        if folder.is_link(entry) and (folder.path / entry).is_dir():
            plan.notes[entry] = "is a link to a folder, and stays one: nothing in it is rewritten"
    return plan


def _by_use(models: _Models, options: Options) -> tuple[list[Path], list[Path]]:
    """Give the graphs that the recorded program loaded, and the others."""
    if not (used := sessions_of(options.inputs, models)):
        raise UsageError("the recorded program loaded none of these graphs; record it with them")
    return list(used), [graph for graph in models if graph not in used]


def _choose_to_quantize(plan: FolderPlan, models: _Models) -> None:
    """Keep the float graphs. The program may use any of them, so each needs samples."""
    misfits = plan.misfits
    narrow = [graph for graph in plan.graphs if _is_narrow(models[graph])]
    if any(graph not in narrow for graph in plan.graphs):
        plan.skip(narrow, f"{_COPIED}: it is quantized or float16 already")
    for graph in [graph for graph in plan.graphs if graph in misfits]:
        if _has_weights(models[graph]):
            raise UsageError(
                f"{graph.as_posix()} would stay float, for it has no samples: {misfits[graph]}. "
                "`qpasses record` gathers samples for each graph that your program uses"
            )
        plan.skip([graph], f"{_COPIED}: it has no samples, and no weights either")


def _has_logits(stored: StoredModel) -> bool:
    """Go by the name, since an encoder's result has the same three axes."""
    return any("logit" in output.name.lower() for output in stored.proto.graph.output)


def _has_weights(stored: StoredModel) -> bool:
    parts = program_of(stored).nested
    tensors = (one for part in parts for one in (*part.constants.values(), *part.defaults.values()))
    return bool(stored.proto.functions) or any(len(tensor.dims) > 1 for tensor in tensors)


def _share_flags(models: _Models, options: Options) -> dict[Path, Options]:
    """Keep the flags for a language model's logits from the other graphs beside one."""
    plan = _share_names(models, options)
    others = [graph for graph in models if not _has_logits(models[graph])]
    for graph in others if len(others) < len(models) else ():
        plan[graph] = replace(plan[graph], last_token=False, max_kl=None)
    return plan


def _share_samples(models: _Models, plan: dict[Path, Options]) -> dict[Path, UsageError]:
    """Give each graph in the plan its samples, or none; say why for those that get none."""
    misfits = {}
    for graph, options in plan.items():
        inputs, test_inputs = (
            [own for one in given for own in _own_samples(one, graph, list(models))]
            for given in (options.inputs, options.test_inputs)
        )
        plan[graph] = replace(options, inputs=inputs, test_inputs=test_inputs)
        try:
            _check_fit(models[graph], resolved(plan[graph], models[graph]))
            if options.test_inputs and not test_inputs:
                raise UsageError("--test-inputs has no subfolder of its name")
        except UsageError as misfit:
            misfits[graph], plan[graph] = misfit, replace(options, inputs=(), test_inputs=())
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


def _own_samples(given: Any, graph: Path, graphs: list[Path]) -> list[Any]:
    """Pick the graph's subfolder, if a folder of samples has one for any graph."""
    if not isinstance(given, str | os.PathLike) or is_recording(given):
        return [given]
    if (own := Path(given, graph.stem)).is_dir():
        return [own]
    is_divided = any(Path(given, other.stem).is_dir() for other in graphs)
    return [] if is_divided and not any(Path(given).glob("*.np[yz]")) else [given]


def _check_fit(stored: StoredModel, options: Options) -> None:
    """Raise UsageError unless there is a first sample, and it fits the model."""
    program = program_of(specialize(stored, options))
    if next(iter(GivenSamples(options.inputs, program)), None) is None:
        raise UsageError("none is in a subfolder of its name")


def _is_narrow(stored: StoredModel) -> bool:
    graphs = [body for body in bodies(stored.proto.graph) if isinstance(body, onnx.GraphProto)]
    types = {tensor.data_type for graph in graphs for tensor in graph.initializer}
    operators = {lookup(node.domain, node.op_type) for graph in graphs for node in graph.node}
    return onnx.TensorProto.FLOAT16 in types or any(operator.quantized for operator in operators)
