"""The forms that a matmul can take."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto


class Activation(Enum):
    STATIC = auto()
    """One calibrated scale, so that a row's result does not depend on its batch."""
    DYNAMIC = auto()
    """One scale for the tensor as it arrives. For a layer that calibration did not reach."""
    PER_TOKEN = auto()
    PER_BLOCK = auto()
    """The kernel quantizes each block of each row itself."""
    FLOAT = auto()


class Conditioning(IntEnum):
    """What is done to the activation first, and undone in the weight. Each includes those above."""

    NONE = 0
    SMOOTHED = 1
    CENTERED = 2
    ROTATED = 3


@dataclass(frozen=True)
class Form:
    activation: Activation
    conditioning: Conditioning = Conditioning.NONE
    bits: int = 8
    block: int = 0
    """Weights that share a scale; 0 for a whole column."""

    def __str__(self) -> str:
        kinds = {
            Activation.STATIC: "static int8",
            Activation.DYNAMIC: "dynamic int8",
            Activation.PER_TOKEN: "per-token int8",
        }
        kind = kinds.get(self.activation, f"{self.bits}-bit blocks")
        return f"{kind}, {self.conditioning.name.lower()}" if self.conditioning else kind


STATIC = tuple(Form(Activation.STATIC, conditioning) for conditioning in Conditioning)
DYNAMIC = Form(Activation.DYNAMIC)
PER_TOKEN = (
    Form(Activation.PER_TOKEN, Conditioning.SMOOTHED),
    Form(Activation.PER_TOKEN, Conditioning.ROTATED),
)
INTEGER_BLOCKS = (
    Form(Activation.PER_BLOCK, Conditioning.SMOOTHED, bits=8, block=64),
    Form(Activation.PER_BLOCK, Conditioning.ROTATED, bits=4, block=64),
    Form(Activation.PER_BLOCK, Conditioning.SMOOTHED, bits=4, block=128),
    Form(Activation.PER_BLOCK, Conditioning.ROTATED, bits=4, block=128),
)
WEIGHT_ONLY = (
    Form(Activation.FLOAT, bits=8, block=128),
    Form(Activation.FLOAT, bits=4, block=32),
    Form(Activation.FLOAT, Conditioning.SMOOTHED, bits=4, block=32),
)
