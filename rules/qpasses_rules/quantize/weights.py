"""Round a weight matrix, which has a row for each input channel, to integer codes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from qpasses.rewrite import Array
from qpasses_rules.common.saturation import SAFE_PAIR

_DAMPING = 0.03
"""Of the mean diagonal. With less, the rounding fits the few calibration rows and not the rest."""
_BATCH, _SPAN = 32, 768
"""Rows that are rounded between matrix products, and that make up for one another."""
_LEAST_SCALE = 2.0**-60
_TINY = np.finfo(np.float32).tiny

HessianFactors: TypeAlias = Sequence[Array]
"""GPTQ's Cholesky factor of the Hessian, for each span of channels."""


@dataclass(frozen=True)
class Codes:
    codes: Array
    """int8, in the shape of the weight."""
    scales: Array
    """A row for each block, or a single row."""
    block: int

    @classmethod
    def joined(cls, parts: Sequence[Codes]) -> Codes:
        """Put columns side by side."""
        codes, scales = np.hstack([p.codes for p in parts]), np.hstack([p.scales for p in parts])
        return cls(codes, scales, parts[0].block)

    def real(self, columns: Array | slice = slice(None)) -> Array:
        codes, scales = self.codes[:, columns], self.scales[:, columns]
        return codes * (scales if len(scales) == 1 else scales.repeat(self.block, 0)[: len(codes)])

    def packed(self, bits: int) -> Array:
        """Lay the codes out as MatMulNBits takes them: by column, block and byte."""
        depth, count = self.codes.shape
        rows = np.pad(self.codes, [(0, -depth % self.block), (0, 0)])
        unsigned: Array = rows.view(np.uint8) + np.uint8(2 ** (bits - 1))
        if bits == 4:
            unsigned = unsigned[::2] | unsigned[1::2] << 4
        return np.ascontiguousarray(unsigned.T).reshape(count, len(self.scales), -1)


def per_column(
    weight: Array,
    saturates: bool = False,
    least: Array | float = 0,
    hessian: HessianFactors | None = None,
) -> Codes:
    """Round to int8 with a scale for each column, of at least `least`.

    For a kernel that `saturates`, the steps are widened until no two neighbouring rows add up to
    more than `SAFE_PAIR`. That costs about a third of a bit, where 7-bit weights cost a whole one.
    """
    scales = np.maximum(np.maximum(weight.max(0), -weight.min(0)) / 127, least)
    even, odd = slice(0, len(weight) - 1, 2), slice(1, None, 2)
    if saturates:
        sums = np.abs(weight[even] + weight[odd]).max(0, initial=0)
        scales = np.maximum(scales, sums / (SAFE_PAIR - 1))  # Rounding may add one.
    scales = np.where(scales > _TINY, scales, 1).astype(np.float32)
    codes, _ = _rounded(weight, lambda _: scales, _BATCH, 8, hessian)
    if saturates and hessian is not None:  # GPTQ moves a code by more than half a step.
        first = codes[even].astype(np.int16)
        codes[odd] = codes[odd].clip(-SAFE_PAIR - first, SAFE_PAIR - first)
    return Codes(codes, scales[None], len(weight))


def in_blocks(weight: Array, bits: int, block: int, hessian: HessianFactors | None = None) -> Codes:
    """Round with a scale for each block of rows."""
    lowest = -(2 ** (bits - 1))
    codes, scales = _rounded(weight, lambda part: _block_scales(part, lowest), block, bits, hessian)
    return Codes(codes, scales, block)


def _rounded(
    weight: Array,
    scale_of: Callable[[Array], Array],
    block: int,
    bits: int,
    hessian: HessianFactors | None,
) -> tuple[Array, Array]:
    """Round block by block. With a `hessian`, later rows make up for the errors of earlier ones."""
    codes, scales = np.empty(weight.shape, np.int8), []
    errors = np.empty((min(_SPAN, len(weight)), weight.shape[1]), np.float32)
    lowest, highest = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    for start in range(0, len(weight), block):
        exact, first = weight[start : start + block], start % _SPAN
        if hessian is None:
            scales.append(scale := scale_of(exact))
            codes[start : start + block] = np.rint(exact / scale).clip(lowest, highest)
            continue
        shares = hessian[start // _SPAN][first : first + block]
        part: Array = exact + shares[:, :first] @ errors[:first]
        scales.append(scale := scale_of(part))
        part, steps, own = part / scale, exact / scale, errors[first : first + len(exact)]
        for row, wanted in enumerate(part):
            wanted += shares[row, first : first + row] @ own[:row]
            np.minimum(np.maximum(np.rint(wanted, out=wanted), lowest), highest, out=wanted)
            np.subtract(steps[row], wanted, out=own[row])
        own *= scale
        codes[start : start + block] = part
    return codes, np.stack(scales)


def _block_scales(part: Array, lowest: int) -> Array:
    """Send the weight of largest magnitude to the lowest code, which has no positive partner."""
    high, low = part.max(0), part.min(0)
    scales = np.where(high > -low, high, low) / lowest
    # The kernel sums unsigned codes and then subtracts, so a block of zeros errs by its scale.
    return np.where(np.abs(scales) > _LEAST_SCALE, scales, _LEAST_SCALE).astype(np.float32)


def hessian_factors(rows: Array) -> HessianFactors:
    """Give how much each channel takes on of each earlier channel's rounding error.

    It can make up for that error as far as the two move together in these rows of the activation.
    This is GPTQ (Frantar et al., 2022), within spans of channels.
    """
    return [_shares(rows[:, start : start + _SPAN]) for start in range(0, rows.shape[1], _SPAN)]


def _shares(rows: Array) -> Array:
    moments = rows.T @ rows
    diagonal = np.diag_indices_from(moments)
    # The fewer rows there are for each channel, the less their correlations are believed.
    moments[diagonal] *= 1 + min(len(moments) / len(rows), 4) / 10
    moments[diagonal] += _DAMPING * moments[diagonal].mean() + _TINY
    upper = np.linalg.cholesky(moments[::-1, ::-1])[::-1, ::-1]
    return np.ascontiguousarray((upper / upper[diagonal]).T, np.float32)
