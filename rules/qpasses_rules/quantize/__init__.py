"""The lossy rules of `quantize`, and how their forms are fitted and weighed.

forms, machine, costs           what a layer can become, what a target runs, and how quickly
grids, conditioning, weights    the arithmetic: ranges, smoothing and rotation, rounding
layers, recipes                 a float layer in the graph, and its quantized form in numpy
matmuls, units                  the rules
matmul_sites, unit_sites        the choices that each layer has, which `planner` gathers
"""

from qpasses_rules.quantize.matmuls import quantize_matmul, quantize_table
from qpasses_rules.quantize.units import cancel_equalization, quantize_unit

__all__ = ["cancel_equalization", "quantize_matmul", "quantize_table", "quantize_unit"]
