"""Dynamic quantization to float8: in numpy, as a rewrite of matmuls, and in `functions` as ONNX."""

from qpasses_rules.float8.scheme import TYPES, quantize, spread

__all__ = ["TYPES", "quantize", "spread"]
