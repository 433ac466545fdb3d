"""x86 without VNNI adds each two neighbouring uint8 x int8 products in 16 bits, with saturation."""

from qpasses.base.options import Options
from qpasses.rewrite import Option

SAFE_PAIR = 128
"""Two neighbouring signed codes may add up to this, since 255 times it fits in 16 bits."""
SAFE_CODE = SAFE_PAIR // 2
"""The bound on signed codes whose neighbours are not known."""

PROVABLY_SAFE = Option(
    "provably_safe", "leave no kernel that any input could saturate", commands=()
)


def may_saturate(options: Options) -> bool:
    """Tell whether the result may come to run on such a processor."""
    return options.cpu in (None, "avx2") and options.target != "onnxruntime-arm"
