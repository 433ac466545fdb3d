"""How quickly a runtime works, by kind of CPU and number of threads."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from statistics import fmean
from typing import NamedTuple

from qpasses.base.options import Options
from qpasses.quantization.estimates import Estimate

_SERIAL = {"weight_byte": 0.2, "block": 1, "element": 0.25, "conversion": 0.4, "node": 1}
"""The share of a rate that threads do not divide (Amdahl's law), from timings on one and on two."""
_SERIAL_IN_PRODUCTS = 0.08


@dataclass(frozen=True)
class Rates:
    """Nanoseconds on one thread. `python -m tools.fit_costs` measures them."""

    float_product: float
    """For each multiplication of a matmul or convolution."""
    int8_product: float
    block_product: float
    """With weights in blocks, which are unpacked as they are used."""
    float_depthwise: float
    int8_depthwise: float
    weight_byte: float
    """To fetch a weight that is not in the cache, which rules a layer with few rows."""
    block: float
    """To start on a block of weights, in such a layer."""
    element: float
    """For each element of a simple pass over a tensor, such as Mul or QuantizeLinear."""
    conversion: float
    """For each element of an image that goes between floats and codes, and changes its layout."""
    node: float

    def under(self, options: Options) -> Rates:
        """Give the rates on as many threads as the result will run on."""
        threads = options.threads or 1
        return Rates(**{name: rate / speedup(name, threads) for name, rate in vars(self).items()})


class RatesByCpu(NamedTuple):
    """A runtime's rates on each kind of CPU that `--cpu` names."""

    avx2: Rates
    vnni: Rates
    arm: Rates

    def under(self, options: Options) -> Rates:
        """Give the rates to plan with. Without `--cpu`, each is the mean of the two for x86."""
        cpus = [options.cpu] if options.cpu else ["avx2", "vnni"]
        each = {cpu: asdict(getattr(self, cpu).under(options)) for cpu in cpus}
        by_name = {name: {cpu: each[cpu][name] for cpu in cpus} for name in vars(self.avx2)}
        return Rates(**{name: Estimate.of(fmean(by.values()), by) for name, by in by_name.items()})


def speedup(rate: str, threads: int) -> float:
    """Give how many times quicker that many threads do the work that this rate is for."""
    serial = _SERIAL.get(rate, _SERIAL_IN_PRODUCTS)
    return 1 / (serial + (1 - serial) / threads)
