"""Store a weight or bias that a rule has recomputed."""

import numpy as np
from onnx_ir import DataType, Value

from qpasses.rewrite import Array, Builder, require


def stored(b: Builder, array: Array, dtype: DataType) -> Value:
    """Add the array as a constant; decline if it leaves the normal range of the type."""
    largest = np.abs(array).max(initial=0)
    require(largest <= dtype.max, "a new weight or bias would not be finite")
    require(not 0 < largest < dtype.tiny, "a new weight or bias would underflow")
    return b.constant(array, dtype)
