"""How far the original's own result moves when its floats are nudged in their last bits.

That tells a code that lay on a rounding boundary, or a sum that cancels, from a fault.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from qpasses.base.arrays import Array, energy, epsilon, is_code, is_float, real
from qpasses.metrics import tolerances
from qpasses.metrics.elements import gap, local_scale
from qpasses.runtime.executor import Executor, Values
from qpasses.runtime.program import Node
from qpasses.validation.alignment.structure import is_step, quantizes, sums_products, writes_codes

_PATTERNS = 3
"""All one way, and two at random. Each is tried in both directions, so every tie tips in one."""
TRIALS = 2 * _PATTERNS


def nudged(value: Any, amount: float, trial: int, relative: bool = False) -> Any:
    """Move a float tensor by this share of its local scale, or else of itself."""
    if not is_float(value) or is_code(value):
        return value
    pattern, is_down = divmod(trial, 2)
    step = np.abs(real(value)) if relative else local_scale(value).reshape(value.shape)
    amount *= tolerances.FLOAT64 / tolerances.FLOAT32 if value.dtype == np.float64 else 1
    step = step * max(amount, 2 * epsilon(value.dtype)) * (-1 if is_down else 1)
    if pattern:
        step *= np.random.default_rng(pattern).integers(0, 2, value.shape, np.int8) * 2 - 1
    with np.errstate(all="ignore"):
        return np.asarray(real(value) + step).astype(value.dtype)


def trials_of(value: Any, amount: float) -> list[Any]:
    """Give an input for each trial, moved by this share of itself unless it is whole numbers."""
    if not amount or is_whole(value):
        return [value] * TRIALS
    return [nudged(value, amount, trial, relative=True) for trial in range(TRIALS)]


def is_whole(value: Any) -> bool:
    """Whole numbers, such as a mask or a size, carry no rounding."""
    return not is_float(value) or np.array_equal(real(value), np.rint(real(value)))


def in_series(region: Sequence[Node], counted: Container[Node]) -> dict[Node, int]:
    """Give for each node how many of the counted lie on the longest way to it, itself included."""
    depth: dict[str, int] = {}
    for node in region:
        deepest = max((depth.get(name, 0) for name in node.reads), default=0)
        depth.update(dict.fromkeys(node.writes, deepest + (node in counted)))
    return {node: depth[node.writes[0]] for node in region}


def responses(
    executor: Executor,
    region: Sequence[Node],
    feeds: Mapping[str, Any],
    result: str,
    windows: Mapping[Node, float],
    amount: float,
) -> list[Any]:
    """Run the region for each trial, with `feeds` nudged by `amount` and nodes by a window."""
    stepped = {node.input(0) for node in region if is_step(node)}
    values = {
        name: trials_of(value, amount * (name not in stepped)) for name, value in feeds.items()
    }
    executor, depths = replace(executor, count=TRIALS), in_series(region, windows)
    for depth in range(max(depths.values()) + 1):
        stage = [
            _nudging(node, values, executor, windows[node]) if node in windows else node
            for node in region
            if depths[node] == depth
        ]
        later = {result, *(name for node in region if depths[node] > depth for name in node.reads)}
        if wanted := [name for node in stage for name in node.writes if name in later]:
            fed = {name: values[name] for node in stage for name in node.reads if name in values}
            count = TRIALS if depth or amount else 1  # Until a nudge, all trials are the same.
            found = replace(executor, count=count).run(stage, fed, wanted)
            values |= {name: results * (TRIALS // count) for name, results in found.items()}
    return values[result]


def _nudging(node: Node, values: Values, executor: Executor, amount: float) -> Node:
    """Copy a node so that it reads a nudged float or scale, which is added to `values`."""
    position, first = 0, values.get(node.input(0), [None])
    if is_float(first[0]) and not is_code(first[0]):
        if not quantizes(node) and not sums_products(node) and is_whole(first[0]):
            return node
        trials = [nudged(value, amount, at, not is_step(node)) for at, value in enumerate(first)]
    elif writes_codes(node) and node.definition.result:
        position = node.definition.result_parameters[0]
        scale = node.inputs[position]
        stated = values.get(scale) or executor.run([], {}, [scale])[scale]
        trials = [nudged(value, amount, at, relative=True) for at, value in enumerate(stated)]
    else:
        return node
    proto = deepcopy(node.proto)
    proto.input[position] = f"{node.writes[0]} (nudged)"
    values[proto.input[position]] = trials
    return replace(Node.of(proto), position=node.position)


def beyond_boundaries(wanted: Array, got: Array, trials: Sequence[Array], rounding: float) -> int:
    """Count the elements that lie outside the span of the trials."""
    stack = np.stack([real(array) for array in (wanted, *trials)])
    is_real = is_float(wanted) and not is_code(wanted)
    slack = rounding * local_scale(wanted).reshape(wanted.shape) if is_real else 0
    with np.errstate(invalid="ignore"):
        inside = (stack.min(0) - slack <= real(got)) & (real(got) <= stack.max(0) + slack)
    return int(np.count_nonzero(~inside & (gap(wanted, got).reshape(wanted.shape) != 0)))


def is_within_response(
    wanted: Array, got: Array, trials: Sequence[Array], rounding: float, channels: int | None
) -> bool:
    """Tell whether each error is no more than the trials move that element and its neighbours.

    A flipped code that goes through a layer moves all `channels`, each by an amount of its own.
    """
    errors = gap(wanted, got)
    response = np.nan_to_num(np.maximum.reduce([gap(wanted, trial) for trial in trials]), posinf=0)
    slack = rounding * local_scale(wanted) if is_float(wanted) else 0
    if channels is None:
        reach = local_scale(response)
    else:
        reach = response.max(channels if errors.ndim > 1 else None, keepdims=True)
    excess = np.maximum(errors - slack, 0)
    beyond_typical = np.maximum(errors - slack / tolerances.HALF_PEAK_OVER_TYPICAL, 0)
    is_typical = energy(beyond_typical) <= tolerances.RESPONSE_MARGIN * energy(response)
    return bool(is_typical and (excess <= tolerances.RESPONSE_MARGIN * reach).all())
