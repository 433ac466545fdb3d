"""Each operator, described once. Checks, inference, validation and analysis all read this.

ONNX's own schemas give the inputs and attributes of the standard operators; `standard` adds what
they do not say. `contrib` describes onnxruntime's operators, as a plug-in describes its own.
"""

from qpasses.ops import contrib, standard
from qpasses.ops.operator import (
    MICROSOFT,
    Fact,
    InferenceContext,
    Operator,
    QuantizedInput,
    Role,
    Trait,
    define_operator,
    lookup,
    operators,
)

__all__ = [
    "MICROSOFT", "Fact", "InferenceContext", "Operator", "QuantizedInput", "Role", "Trait",
    "contrib", "define_operator", "lookup", "operators", "standard",
]  # fmt: skip
