"""Whether the tokens of a batch may be packed yet."""

from qpasses.rewrite import Option

LEAVE_PADDING = Option(
    "leave_padding", "keep the batch padded, since its layers are yet to be quantized", commands=()
)
