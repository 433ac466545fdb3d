"""The promise a rule makes about the values it rewrites."""

from enum import IntEnum


class Numerics(IntEnum):
    """Ordered from the tightest promise to the loosest."""

    EXACT = 0
    """The same bits, on onnxruntime with its optimizer off."""
    ROUNDING = 1
    """Float rounding only."""
    ONE_STEP = 2
    """A quantized value may move by one code."""
    LOSSY = 3
    """The quantization scheme changes."""

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")
