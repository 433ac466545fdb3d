"""Fill in the inputs that follow from the others: a mask, positions, an empty cache."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from typing import Any

import numpy as np

from qpasses.base.arrays import Array
from qpasses.ops import Role
from qpasses.runtime.messages import Sample
from qpasses.runtime.program import Node, Program
from qpasses.samples.declared import Declared, declared_inputs
from qpasses.samples.roles import Usage, usage_of

CACHE = re.compile("past|cache")
_POSITIONS = re.compile("position")
_SEGMENTS = re.compile("token_type|segment")


def completed(partial: Sample, program: Program) -> dict[str, Any]:
    """Give the whole sample. Raises ValueError for a missing input that does not follow."""
    declared, sample = declared_inputs(program), dict(partial)
    missing = [name for name in declared if name not in sample and name not in program.defaults]
    # Caches go first, and masks next, since the rest follow from those.
    for name in sorted(missing, key=lambda one: (not CACHE.search(one), "mask" not in one)):
        if (value := _derived(declared[name], sample, program)) is not None:
            sample[name] = np.asarray(value).astype(declared[name].dtype.numpy())
    for name in (name for name in missing if name not in sample):
        raise ValueError(f"input {name!r} is missing; it is {declared[name]}")
    return sample


def has_cache(program: Program) -> bool:
    return any(map(is_cache, declared_inputs(program).values()))


def is_cache(one: Declared) -> bool:
    """Tell whether the input holds the keys or values of earlier tokens."""
    return bool(CACHE.search(one.name.lower())) and len(one.shape or ()) >= 3


def is_position(name: str, value: Any) -> bool:
    return (
        bool(_POSITIONS.search(name)) and isinstance(value, np.ndarray) and value.dtype.kind == "i"
    )


def _derived(one: Declared, sample: Sample, program: Program) -> Any:
    declared, name = declared_inputs(program), one.name.lower()
    tensors = {key: value for key, value in sample.items() if isinstance(value, np.ndarray)}
    data = [key for key in declared if key in tensors and not is_cache(declared[key])]
    if (lead := _lead(one.name, [key for key in data if "mask" not in key], tensors)) is None:
        return None
    if one.shape is None or one.is_sequence or not one.dtype:
        return None
    usage = _usage(one.name, program, one.dtype.is_floating_point())
    if is_cache(one):
        return _empty_cache(one, len(lead), program)
    past = _past_length(tensors, declared) if "encoder" not in name else 0
    length = lead.shape[1] if lead.ndim > 1 else 1
    if CACHE.search(name) and one.dtype.name == "BOOL":  # The switch of a merged decoder.
        return np.full(_shape(one, [1]), past > 0)
    if usage.role == Role.MASK and len(one.shape) == 2:
        return np.ones(_shape(one, [len(lead), past + length]))
    if _POSITIONS.search(name) and one.dtype.is_integer():
        masks = [tensors[key] for key in data if "mask" in key and "encoder" not in key]
        is_padded = masks and masks[0].shape == (len(lead), past + length) and _has_cache(declared)
        counts = masks[0].cumsum(1) - 1 if is_padded else np.arange(past + length)[None]
        positions = np.broadcast_to(counts[:, past:].clip(0), (len(lead), length))
        return positions if len(one.shape) == 2 else positions[0] if len(one.shape) == 1 else None
    if _SEGMENTS.search(name) and len(one.shape) == 2:
        return np.zeros((len(lead), length))
    if (
        usage.role in (Role.LENGTH, Role.LAST_POSITION)
        and len(one.shape) <= 1
        and (lead.ndim == 2 or _has_cache(declared))
    ):
        return np.full(_shape(one, [len(lead)]), past + length - (usage.role == Role.LAST_POSITION))
    return None


@lru_cache(maxsize=256)
def _usage(name: str, program: Program, is_float: bool) -> Usage:
    return usage_of(name, program, is_float)


def _lead(name: str, data: list[str], tensors: Sample) -> Array | None:
    """Find the input that this one describes: the first, or the one with its prefix."""
    side = next((one for one in ("encoder", "decoder") if name.startswith(one)), None)
    own = [key for key in data if key.startswith(side)] if side else data
    return next((tensors[key] for key in (*own, *data) if tensors[key].ndim), None)


def _shape(one: Declared, implied: list[int]) -> list[int]:
    pairs = zip(one.shape or (), implied, strict=False)
    return [size if isinstance(size, int) else other for size, other in pairs]


def _has_cache(declared: dict[str, Declared]) -> bool:
    return any(map(is_cache, declared.values()))


def _past_length(tensors: Sample, declared: dict[str, Declared]) -> int:
    caches = (key for key in tensors if is_cache(declared[key]) and "encoder" not in key)
    return next((int(tensors[key].shape[-2]) for key in caches), 0)


def _empty_cache(one: Declared, batch: int, program: Program) -> Array | None:
    """Its first open size is the batch, and its next the length. A last one is a head's width."""
    shape, fills = [], iter([batch, 0] if _has_batch(one) else [0])
    for size in one.shape or ():
        shape.append(size if isinstance(size, int) else next(fills, head_size(one.name, program)))
    return None if None in shape or math.prod(shape) else np.zeros(shape)  # type: ignore[arg-type]


def _has_batch(one: Declared) -> bool:
    return sum(isinstance(size, str) for size in (one.shape or ())[:-1]) > 1


def head_size(cache: str, program: Program) -> int | None:
    """Work out the width of a head that a cache leaves open, from the attention that reads it."""
    for node in program.readers.get(cache, ()):
        if node.op == "GroupQueryAttention":
            heads, shared = node.attribute("num_heads"), node.attribute("kv_num_heads")
            source = program.producers.get(node.input(0))
            while source is not None and not (width := _width(source, program)):
                source = program.producers.get(source.input(0))
            if source is not None:
                return int(width // (heads if node.input(1) else heads + 2 * shared))
    return None


def _width(node: Node, program: Program) -> int:
    """Count the columns of a matmul with a stored weight; 0 for any other node."""
    weight = program.constants.get(node.input(node.definition.find(node.definition.weight)))
    return int(node.attribute("N") or (weight.dims[-1] if weight else 0))
