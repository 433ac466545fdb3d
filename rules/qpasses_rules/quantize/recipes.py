"""A matmul in one of its schemes, in numpy: fitted to what calibration saw, and then evaluated."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from qpasses.model.shelved import Shelved
from qpasses.rewrite import Array
from qpasses_rules.quantize.conditioning import Conditioner
from qpasses_rules.quantize.schemes import Scheme, parse_scheme
from qpasses_rules.quantize.weights import Codes, HessianFactors, hessian_factors

_CHUNK = 1 << 22
"""Weights that are rounded at once, so that a large head needs no copies of its own size."""


@dataclass(frozen=True, eq=False)
class Quantizer:
    """A scheme as it was fitted to one activation, for all the layers that read that."""

    scheme: Scheme
    conditioner: Conditioner = field(default_factory=Conditioner)
    mean: Array | None = None
    """Of the activation as given, for bias correction."""
    rows: Shelved[Array] | None = None
    """Of the activation as given, for GPTQ."""

    def tiled(self, times: int) -> Quantizer:
        """Give the quantizer of rows that hold several of these side by side."""

        def tile(vector: Array | None) -> Array | None:
            return None if vector is None else np.tile(vector, times)

        shift, factors = tile(self.conditioner.shift), tile(self.conditioner.factors)
        conditioner = replace(self.conditioner, shift=shift, factors=factors)
        return Quantizer(self.scheme, conditioner, tile(self.mean))

    def codes(self, conditioned: Array) -> Codes:
        """Round a conditioned weight."""
        return self.scheme.round(conditioned, None if self.rows is None else _hessian(self))

    def bias(self, weight: Array, codes: Codes) -> Array | None:
        """Give the bias with which the mean activation gets the result that it had."""
        if self.mean is None:
            return None
        center = self.conditioner.activation(self.mean)
        kept = center @ codes.real() if center.any() else np.float32(0)
        return np.asarray(self.mean @ weight - kept)


@dataclass
class MatMulRecipe:
    quantizer: Quantizer
    _rounded: Shelved[tuple[Codes, Array | None]] | None = None

    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> MatMulRecipe:
        factors = np.array(plain["factors"], np.float32) if "factors" in plain else None
        conditioner = Conditioner(None, factors, plain.get("rotation", 0))
        return cls(Quantizer(parse_scheme(plain), conditioner))

    def rounded(self, read_weight: Callable[[], Array]) -> Shelved[tuple[Codes, Array | None]]:
        """Give the codes and the bias. They are kept, since several plans share a recipe."""
        if self._rounded is None:
            weight, quantizer = read_weight(), self.quantizer
            parts, biases = [], []
            for some in np.array_split(
                weight, min(weight.size // _CHUNK + 1, weight.shape[1]), axis=1
            ):
                columns = np.ascontiguousarray(some)
                parts.append(quantizer.codes(quantizer.conditioner.weight(columns)))
                if (bias := quantizer.bias(columns, parts[-1])) is not None:
                    biases.append(bias)
            self._rounded = Shelved(
                (Codes.joined(parts), np.concatenate(biases) if biases else None)
            )
        return self._rounded


@dataclass(frozen=True)
class LookupRecipe:
    """A table is rounded as the weight of a head would be: its rows are that weight's columns."""

    head: MatMulRecipe
    is_shared: bool = False

    @classmethod
    def parse(cls, plain: Mapping[str, Any]) -> LookupRecipe:
        return cls(MatMulRecipe.parse(plain), plain.get("is_shared", False))


@lru_cache(maxsize=1)
def _hessian(quantizer: Quantizer) -> HessianFactors:
    """The layers of one site are rounded in turn, so the last answer is the one to keep."""
    assert quantizer.rows is not None
    rows = quantizer.conditioner.activation(quantizer.rows.fetch())
    return hessian_factors(rows - rows.mean(0))  # The bias takes care of the mean.
