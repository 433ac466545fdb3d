"""A program that is loaded in some mode, with the settings that it needs there."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any, Self

import numpy as np
import onnx

from qpasses.base.arrays import is_narrow
from qpasses.model.scratch import Scratch, needing
from qpasses.model.stored import read
from qpasses.runtime import reference
from qpasses.runtime.client import Runtime, held_among
from qpasses.runtime.messages import Cause, Load, Mode, Packed, Run, RunFailure, Sample
from qpasses.runtime.process import Child, Died
from qpasses.runtime.program import Program

LOOP_SECONDS = 10.0
"""How long one run of a model with a Loop may take, plus a second for each million weights."""
FEW_WEIGHTS = 1 << 18
"""A model with fewer has its memory capped, so that a small file cannot ask for gigabytes."""
_ATTEMPTS = 3
"""A run may be under way when another aborts the child."""


class Session:
    """A program that is loaded on its first run, and again if the child has died since."""

    _numbers = itertools.count(1)

    def __init__(
        self, runtime: Runtime, program: Program, mode: Mode, as_is: bool = False, **settings: Any
    ) -> None:
        """A program that is loaded `as_is` gets this processor's own arithmetic."""
        self._runtime, self._program, self._mode = runtime, program, mode
        self._as_is, self._settings = as_is, settings
        self._number = next(self._numbers)
        self._load: Load | None = None
        self._host: Child | None = None
        self.runs = 0
        """How many samples it has been given since it was last loaded."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._host:
            self._host.unload(self._number)

    def run(self, sample: Sample) -> dict[str, Any]:
        return self.run_all([sample])[0]

    def run_all(self, samples: Sequence[Sample], holds: bool = False) -> list[dict[str, Any]]:
        """Give the outputs for each sample, of which the program takes the inputs that it has.

        With `holds`, large outputs stay in the child, unless a model has aborted that before.
        """
        runtime, inputs = self._runtime, self._program.inputs
        fed = [{k: _packed(v) for k, v in sample.items() if k in inputs} for sample in samples]
        load = self._load = self._load or self._prepared()
        for _ in range(_ATTEMPTS):
            try:
                with runtime.turn(load):
                    child = runtime.holder_of(held_among([[*sample.values()] for sample in fed]))
                    if child is not self._host:
                        child.ask(self._number, load)
                        self._host, self.runs = child, 0
                    self.runs += len(fed)
                    replies = child.ask(self._number, Run(fed, holds and not runtime.has_aborted))
            except Died as death:
                if death.alone:
                    break
            else:
                for held in held_among([[*reply.values()] for reply in replies]):
                    weakref.finalize(held, child.released.append, held.key)
                return [{name: _unpacked(v) for name, v in reply.items()} for reply in replies]
        raise RunFailure(f"{runtime.name} aborted", Cause.ABORT)

    def _prepared(self) -> Load:
        program, mode, whole = self._program, self._mode, self._program.outermost
        settings: dict[str, Any] = {}
        edits: Sequence[reference.Edit] = ()
        if self._runtime.is_onnxruntime and mode != Mode.TIMED:
            settings["capped"] = whole.weights < FEW_WEIGHTS
            if "Loop" in program.operators:
                settings["seconds"] = LOOP_SECONDS + whole.weights / 1e6
            if "DynamicQuantizeLSTM" in program.operators:
                settings["threads"] = 1  # It quantizes each thread's share of the batch apart.
            settings["packs"] = "MatMulNBits" in program.operators  # It is too slow otherwise.
            if not self._as_is:
                program, edits = self._computed_alike_anywhere(program)
        model = reference.edited(program, edits).SerializeToString()
        return Load(model, str(program.folder), mode, **settings | self._settings)

    def _computed_alike_anywhere(self, program: Program) -> tuple[Program, list[reference.Edit]]:
        edits: list[reference.Edit] = []
        if self._mode == Mode.REFERENCE:
            if not program.operators.isdisjoint(reference.FOURIER):
                edits.append(reference.fourier_in_double)
            if any(reference.sums_mapped_weight(node, program) for node in program.nodes):
                edits.append(reference.aligned_sums)
        elif reference.may_fuse_signed_codes(program) and saturates(self._runtime):
            program = self._as_optimized(program)
        if "MatMulNBits" in program.operators and not rounds_blocks(self._runtime):
            edits.append(reference.rounded_blocks)
        if reference.has_integer_kernels(program) and saturates(self._runtime):
            edits.append(reference.unsigned_operands)
        return program, edits

    def _as_optimized(self, program: Program) -> Program:
        """Give the graph that onnxruntime's optimizer makes, in which every kernel shows."""
        with needing("room for the model"):
            self._scratch = Scratch()
        path = self._scratch.path / "optimized.onnx"
        with self._runtime.load(program, Mode.DEPLOYED, as_is=True, save_as=str(path)) as session:
            session.run_all([])
        optimized = Program.of(read(path).proto, path.parent)
        for graph in (part.graph for part in optimized.nested):
            # onnxruntime 1.24 writes a subgraph's initializers twice, and then refuses them.
            last = {tensor.name: at for at, tensor in enumerate(graph.initializer)}
            for at in reversed(range(len(graph.initializer))):
                if last[graph.initializer[at].name] != at:
                    del graph.initializer[at]
        return Program.of(optimized.model, optimized.folder)


@cache
def saturates(runtime: Runtime) -> bool:
    """Tell whether pairs of uint8 by int8 products are added in 16 bits, as on x86 without VNNI."""
    probe = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]>'
        "probe (uint8[1,2] a, int8[2,1] b) => (int32[1,1] y) { y = MatMulInteger(a, b) }"
    )
    feeds = {"a": np.full((1, 2), 255, np.uint8), "b": np.full((2, 1), 127, np.int8)}
    with runtime.load(Program.of(probe), as_is=True) as session:
        return bool(session.run(feeds)["y"].item() != 2 * 255 * 127)


@cache
def rounds_blocks(runtime: Runtime) -> bool:
    """Tell whether MatMulNBits has its int8 kernel. On x86 without AVX2 it stays in float."""
    probe = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13, "com.microsoft": 1]>'
        "probe (float[1,32] a) => (float[1,1] y)"
        f"<uint8[1,1,16] w = {{{', '.join(['153'] * 16)}}}, float[1] s = {{1}}> {{"  # All ones.
        "y = com.microsoft.MatMulNBits<K=32, N=1, bits=4, block_size=32, accuracy_level=4>(a, w, s)"
        "}"
    )
    feeds = {"a": np.array([[127, *[0.25] * 31]], np.float32)}
    with runtime.load(Program.of(probe), as_is=True) as session:
        return bool(session.run(feeds)["y"].item() < 128)


def _packed(value: Any) -> Any:
    """Wrap a type that numpy lacks, which the runtimes' Python bindings cannot take."""
    value = np.asarray(value) if isinstance(value, np.generic) else value
    if not isinstance(value, np.ndarray) or not is_narrow(value.dtype):
        return value
    tensor = onnx.numpy_helper.from_array(value)
    return Packed(tensor.data_type, value.shape, tensor.raw_data)


def _unpacked(value: Any) -> Any:
    if not isinstance(value, Packed):
        return value
    tensor = onnx.TensorProto(data_type=value.element_type, dims=value.shape, raw_data=value.data)
    return onnx.numpy_helper.to_array(tensor)
