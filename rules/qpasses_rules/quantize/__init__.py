"""The lossy rules of `quantize`, and how their forms are fitted and weighed.

schemes, machine, costs         what a matmul can become, what a target runs, and how quickly
grids, conditioning, weights    the arithmetic: ranges, SmoothQuant and rotation, GPTQ
layers, recipes                 a float layer in the graph, and its quantized form in numpy
matmuls, units, skips           the rules for matmuls and tables, convolutions and residual sums
matmul_sites, unit_sites        the choices that each of those layers has
windows, attention, ...         rarer layers, each with its rule and its choices
sharing                         keeps one copy of a weight that several layers read
halves, exposing                prepare the float model: widen float16, bring layers into view
planner                         gathers the choices for one target
"""

from qpasses_rules.quantize.accuracy_levels import raise_accuracy_level
from qpasses_rules.quantize.attention import quantize_attention
from qpasses_rules.quantize.exposing import (
    einsum_as_matmul,
    inline_layer_functions,
    mean_as_global_pool,
)
from qpasses_rules.quantize.filters import quantize_filters
from qpasses_rules.quantize.halves import widen_float16
from qpasses_rules.quantize.matmuls import quantize_matmul, quantize_table
from qpasses_rules.quantize.products import quantize_product
from qpasses_rules.quantize.recurrent import quantize_lstm, quantize_steps
from qpasses_rules.quantize.skips import quantize_skip
from qpasses_rules.quantize.stacks import quantize_stack
from qpasses_rules.quantize.units import cancel_equalization, quantize_unit
from qpasses_rules.quantize.windows import quantize_windows

QDQ_RULES = (quantize_matmul, quantize_table, quantize_stack, quantize_unit, quantize_product)
"""Those that need nothing but standard operators."""

__all__ = [
    "QDQ_RULES",
    "cancel_equalization",
    "einsum_as_matmul",
    "inline_layer_functions",
    "mean_as_global_pool",
    "quantize_attention",
    "quantize_filters",
    "quantize_lstm",
    "quantize_matmul",
    "quantize_product",
    "quantize_skip",
    "quantize_stack",
    "quantize_steps",
    "quantize_table",
    "quantize_unit",
    "quantize_windows",
    "raise_accuracy_level",
    "widen_float16",
]
