"""What a target offers: the schemes and rules that it runs, and how quickly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx_ir import Node

from qpasses.rewrite import Rule
from qpasses_rules.quantize.rates import Rates, RatesByCpu
from qpasses_rules.quantize.schemes import Scheme, StaticInt8, StaticQDQ


@dataclass(frozen=True)
class Machine:
    rates: RatesByCpu | Rates
    """One set stands in for a target that is not a CPU, and gives no estimate of speed."""
    schemes: Sequence[Scheme]
    """For matmuls. Other layers hold their activations as the first does."""
    rules: Sequence[Rule]
    """The lossy rules whose results it runs, and so the kinds of layer that may be quantized."""
    has_float: bool = True
    """Without it every layer must be quantized, and no channel can have a factor."""
    widens_halves: bool = False
    """It computes float16 no quicker than float32."""
    transposed_work: Callable[[Node], float | None] = lambda _: 1
    """How many times its own products a ConvTranspose takes in integers; None if it cannot."""
    is_timed: bool = True
    """Without rates of its own, the smallest model is sought and not the quickest."""

    @property
    def saturates(self) -> bool:
        return self.schemes[0].saturates

    @property
    def is_symmetric(self) -> bool:
        return isinstance(first := self.schemes[0], StaticInt8) and first.is_symmetric

    @property
    def has_contrib(self) -> bool:
        """Whether it runs onnxruntime's fused integer operators. Other targets get Q/DQ."""
        return not isinstance(self.schemes[0], StaticQDQ)
