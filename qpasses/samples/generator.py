"""Whole samples for a model, in the order in which they are worth trying."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qpasses.base.arrays import Array, is_code, is_float, total_size
from qpasses.base.errors import UnverifiedError
from qpasses.ops import Role
from qpasses.runtime import tensors
from qpasses.runtime.installed import has_sturdy_kernels
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Program
from qpasses.samples.completion import completed, head_size, is_cache, is_position
from qpasses.samples.declared import declared_inputs, free_axes, spell
from qpasses.samples.roles import Usage, usage_of
from qpasses.samples.sizes import Dimensions, Shapes
from qpasses.samples.values import Draw, Extreme

MAX_ELEMENTS = 1 << 25
"""In all the generated inputs of one sample."""

_SMALL_WEIGHTS = 100_000
"""A model with fewer elements in its constants and inputs is cheap enough for more samples."""
_AMPLE = 100_000
_LONG = 67
"""Past the widths of vector registers and the block sizes of most kernels."""
_MAX_SETTING = 4
"""A factor with no more elements than this, beside a larger input, is a rate or a temperature."""
_MAX_TRACED, _MAX_TRACED_ELEMENTS = 24, 1 << 20


class Generator:
    def __init__(self, program: Program) -> None:
        self._program = program
        declared = declared_inputs(program)
        self._inputs = {name: one for name, one in declared.items() if name not in program.defaults}
        self.usages = {
            name: usage_of(name, program, one.dtype.is_floating_point())
            for name, one in self._inputs.items()
        }
        for name, one in self._inputs.items():
            if is_cache(one) and (size := head_size(name, program)):
                self.usages[name].sizes[-1] = size
        self._dimensions = Dimensions(self._inputs, self.usages)

    def attempts(self) -> Iterator[list[Sample]]:
        """Samples that alternate between two sizes. Each list is for when the last did not run."""
        for one in self._inputs.values():
            if one.dtype == ir.DataType.UNDEFINED:
                raise UnverifiedError(f"cannot generate input {one.name!r}; pass --inputs")
        pairs = (
            one for one in self._dimensions.attempts() if max(map(_elements, one)) <= MAX_ELEMENTS
        )
        if (first := next(pairs, None)) is None:
            raise self._too_large()
        # Values are tamed early on, since a larger size is no cure for a value out of range.
        yield self._samples(first, tame=False)
        yield self._samples(first, tame=True)
        traced = (next(self._dimensions.attempts(size)) for size in self._stated_sizes())
        others = [*pairs, *(one for one in traced if _elements(one[0]) <= _MAX_TRACED_ELEMENTS)]
        for tame in (False, True):
            yield from (self._samples(pair, tame) for pair in others)

    def brief(self) -> list[Sample]:
        """For statistics: the first attempt, or one sample where that is as large as an image."""
        samples = next(self.attempts())
        shapes = min(next(self._dimensions.attempts()), key=_elements)
        is_ample = _AMPLE <= _elements(shapes) <= MAX_ELEMENTS
        return [self._sample(shapes, 0, tame=False)] if is_ample else samples

    def edges(self, plain: Sequence[Sample]) -> Iterator[Sample]:
        """Give samples like the first of these, at the edges of what deployments see."""
        seen = [self._shapes(sample) for sample in plain]
        may_be_empty = has_sturdy_kernels() and not _infers_beside_zero(self._program)
        for number, shapes in enumerate(self._dimensions.edges(seen[0], may_be_empty), len(plain)):
            if shapes not in seen and _elements(shapes) <= MAX_ELEMENTS:
                seen.append(shapes)
                yield self._like(plain[0], shapes, number)
        for extreme in Extreme:
            if moved := self._moved(max(plain[:2], key=total_size), extreme):
                yield self._with_positions(moved)
        if self._is_small(seen[0]):
            yield from self.long(plain[0], _LONG)

    def long(self, like: Sample, length: int) -> Iterator[Sample]:
        """Give samples in which one open size is this long."""
        return self._resized(like, self._dimensions.long(self._shapes(like), length))

    def square(self, like: Sample, size: int) -> Iterator[Sample]:
        """Give a sample in which every open size but the batch is this one, if there is any."""
        return self._resized(like, [self._dimensions.square(self._shapes(like), size)])

    def largest_open(self, sample: Sample) -> int:
        """Give the largest size that the sample has on a free axis."""
        shapes, free = self._shapes(sample), free_axes(self._program)
        return max((shapes[name][axis] for name in free for axis in free[name]), default=0)

    def _resized(self, like: Sample, all_shapes: Iterable[Shapes]) -> Iterator[Sample]:
        for shapes in all_shapes:
            if shapes != self._shapes(like) and _elements(shapes) <= MAX_ELEMENTS // 2:
                yield self._like(like, shapes, 0)

    def _moved(self, plain: Sample, extreme: Extreme) -> Sample | None:
        """Give the sample with each input at the extreme, if any input has that."""
        moved = {
            name: Draw(name, declared.dtype, (), self.usages[name]).at(extreme, plain[name])
            for name, declared in self._inputs.items()
            if isinstance(plain[name], np.ndarray)
        }
        changed = {name: value for name, value in moved.items() if value is not None}
        return {**plain, **changed} if changed else None

    @property
    def _has_cache(self) -> bool:
        return any(map(is_cache, self._inputs.values()))

    def _shapes(self, sample: Sample) -> Shapes:
        first = {
            name: sample[name][0] if one.is_sequence else sample[name]
            for name, one in self._inputs.items()
        }
        return {name: getattr(value, "shape", ()) for name, value in first.items()}

    def _like(self, plain: Sample, shapes: Shapes, number: int) -> Sample:
        """Draw a sample that keeps the switches of another, and so takes its branches."""
        switches = {
            name: plain[name]
            for name, one in self._inputs.items()
            if shapes[name] in ((), (1,)) and shapes[name] == np.shape(plain[name])
            if not one.dtype.is_floating_point() and self.usages[name].role == Role.DATA
        }
        return {**self._sample(shapes, number - number % 4, tame=False), **switches}

    def _with_positions(self, sample: Sample, offset: int = 0) -> Sample:
        """Give the sample the positions and total lengths that its mask and its cache imply."""
        positions = {name for name, value in sample.items() if is_position(name, value)}
        counts = (Role.LENGTH, Role.LAST_POSITION) if self._has_cache else ()
        implied = positions.union(name for name in self.usages if self.usages[name].role in counts)
        with contextlib.suppress(ValueError):
            derived = completed(
                {n: v for n, v in sample.items() if n not in implied}, self._program
            )
            if all(derived[name].shape == sample[name].shape for name in implied):
                return derived | {name: derived[name] + offset for name in positions}
        return sample

    def _stated_sizes(self) -> list[int]:
        """Those in Reshape targets. Tracing may have fixed there a length that is declared open."""
        program = self._program
        targets = [node.input(1) for node in program.nodes if node.op == "Reshape"]
        measured = {node.writes[0] for node in program.nodes if node.op == "Shape"}
        parts = program.ancestry(filter(None, targets), measured.__contains__)
        names = {*targets, *(name for node in parts for name in node.reads)}
        stated = (program.array(name) for name in names if name in program.constants)
        arrays = (one for one in stated if one is not None and one.dtype == np.int64)
        return sorted({int(size) for one in arrays for size in one.flat if size > 1})[:_MAX_TRACED]

    def _samples(self, pair: tuple[Shapes, Shapes], tame: bool) -> list[Sample]:
        return [
            self._sample(pair[number % 2], number, tame) for number in range(self._count(*pair))
        ]

    def _count(self, first: Shapes, second: Shapes) -> int:
        """Two samples, or for a small model enough that each 8-bit input takes every code."""
        if not self._is_small(second) or not self._inputs:
            return 2
        narrow = [
            math.prod(first[name])
            for name, one in self._inputs.items()
            if one.dtype.is_integer() or one.dtype.is_floating_point()
            if one.dtype.bitwidth <= 8
        ]
        needed = math.ceil(256 / max(min(narrow, default=256), 1))
        return max(4, needed if first == second else 2 * needed)

    def _is_small(self, shapes: Shapes) -> bool:
        return self._program.weights + _elements(shapes) <= _SMALL_WEIGHTS

    def _sample(self, shapes: Shapes, number: int, tame: bool) -> Sample:
        sample: dict[str, Any] = {}
        for name, one in self._inputs.items():
            usage, length = self._usage(name, shapes), self._length(name, shapes)
            draw = Draw(name, one.dtype, shapes[name], usage, number, length, tame)
            if one.key_type is not None:
                keys = usage.choices or (["key"] if one.key_type == ir.DataType.STRING else [0])
                values = replace(draw, shape=(len(keys),), usage=Usage()).array().tolist()
                sample[name] = dict(zip(keys, values, strict=True))
            elif one.is_sequence:
                sample[name] = [replace(draw, name=f"{name} {at}").array() for at in range(3)]
            else:
                sample[name] = draw.array()
        if number % 2 and not tame:
            sample |= self._overrides(number)
        return self._with_positions(sample, offset=number % 2)

    def _usage(self, name: str, shapes: Shapes) -> Usage:
        usage, size = self.usages[name], math.prod(shapes[name])
        is_setting = size <= _MAX_SETTING and any(len(one) > 1 for one in shapes.values())
        if usage.role == Role.FACTOR and is_setting and len(shapes[name]) < 2:
            return replace(usage, role=Role.POSITIVE)
        return usage

    def _length(self, name: str, shapes: Shapes) -> int:
        """The size of the sequence that a length would describe: an open one if there is any."""
        if self.usages[name].role not in (Role.LENGTH, Role.LAST_POSITION):
            return 1
        own = self._inputs[name].shape or ()
        sizes = [
            (isinstance(declared, str), self.usages[other].role == Role.MASK, -axis, size)
            for other, shape in shapes.items()
            if len(shape) > 1
            for axis, size in enumerate(shape)
            if (declared := (self._inputs[other].shape or shape)[axis]) not in own[:1]
            or not declared
            if axis or shape[:1] != shapes[name][:1]
        ]
        return max(sizes)[-1] if sizes else 2

    def _overrides(self, number: int) -> dict[str, Array]:
        """Other values for the small defaults. Wide integers may be shapes, and are left."""
        rng, found = np.random.default_rng(number), {}
        for name, tensor in self._program.defaults.items():
            if math.prod(tensor.dims) <= _SMALL_WEIGHTS:
                default = tensors.load(tensor, self._program.folder)
                if is_code(default) and not is_float(default):
                    found[name] = np.asarray(default.astype(np.int32) ^ 1).astype(default.dtype)
                elif is_float(default):
                    scaled = np.where(default == 0, 0.5, default.astype(np.float64))
                    scaled *= rng.uniform(0.5, 0.9, default.shape)
                    found[name] = scaled.astype(default.dtype)
        return found

    def _too_large(self) -> UnverifiedError:
        shapes, _ = next(self._dimensions.attempts())
        name = max(shapes, key=lambda one: math.prod(shapes[one]))
        return UnverifiedError(
            f"input {name!r} has shape {spell(shapes[name])}, and generated inputs are limited to "
            f"{MAX_ELEMENTS:,} elements; pass --inputs or --no-verify"
        )


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _infers_beside_zero(program: Program) -> bool:
    """Find a Reshape that ONNX forbids on an empty batch: a -1 beside it, under `allowzero`."""
    reshapes = (n for n in program.nodes if n.op == "Reshape" and n.attribute("allowzero"))
    targets = (program.producers.get(node.input(1)) for node in reshapes)
    parts = (name for node in targets if node and node.op == "Concat" for name in node.inputs)
    return any(sizes is not None and -1 in sizes for sizes in map(program.array, parts))
