"""The forms that OpenVINO's CPU plug-in runs in integers, and how quickly."""

from collections.abc import Sequence
from dataclasses import replace

from onnx_ir import Node

from qpasses.graph.operators import operand
from qpasses.graph.structure import is_read_once
from qpasses.quantization.problem import Link, Site, Tap
from qpasses_rules import quantize
from qpasses_rules.quantize import matmul_sites
from qpasses_rules.quantize.conditioning import Conditioning
from qpasses_rules.quantize.costs import Costs
from qpasses_rules.quantize.layers import Linear
from qpasses_rules.quantize.machine import Machine
from qpasses_rules.quantize.planner import Layers, MachinePlanner
from qpasses_rules.quantize.rates import Rates, RatesByCpu
from qpasses_rules.quantize.schemes import StaticQDQ
from qpasses_rules.targets.openvino import convolutions
from qpasses_rules.targets.openvino.post_ops import fused_into
from qpasses_rules.targets.shared.conditions import has_free_size

_VNNI = Rates(
    float_product=0.0125,
    int8_product=0.0035,
    block_product=0.0125,
    float_depthwise=0.035,
    int8_depthwise=0.048,
    weight_byte=0.04,
    block=0,
    element=0.15,
    conversion=0.25,
    node=2000,
)
_AVX2 = replace(
    _VNNI,
    float_product=0.024,
    int8_product=0.012,
    block_product=0.024,
    float_depthwise=0.055,
    int8_depthwise=0.088,
    conversion=0.6,
)
RATES = RatesByCpu(avx2=_AVX2, vnni=_VNNI, arm=_AVX2)
"""Measured on an Intel Xeon (Ice Lake), with and without AVX-512. ARM's are borrowed."""

_TRANSPOSE = 6
"""At a free size, a Transpose and its change of layout take as long as this many simple passes.
At a fixed size the two cancel."""


def _matmul_sites(nodes: Sequence[Node], machine: Machine, costs: Costs) -> list[Site | Link]:
    """Add the Transposes around each matmul that becomes a Conv. Two in a row need none between."""
    sites = list(filter(None, matmul_sites.sites(nodes, machine, costs)))
    if not machine.saturates:
        return [*sites]
    sites = list(map(_linked, sites))
    owners = {name: site for site in sites for name in site.nodes}
    layers = {
        node: (layer, owners[node.name], seen.count)
        for node in nodes
        if node.name in owners and (layer := Linear.of(node)) and has_free_size(layer.x)
        if (seen := costs.seen.statistics.get(Tap(layer.x, -1, layer.shape[0])))
    }
    links, chained = [], set[Node]()
    for layer, site, rows in {entry[0].x: entry for entry in layers.values()}.values():
        cost = costs.passes(rows, layer.shape[0], _TRANSPOSE, nodes=3)
        # A sum of several is a residual stream, which others read too.
        writers = fused_into(layer.x, "Gemm", "MatMul") if is_read_once(layer.x) else []
        is_chained = all(node in layers for node in writers)
        is_chained &= len({operand(node) for node in writers}) == 1
        chained.update(writers if is_chained else ())
        links.append(Link(site, layers[writers[0]][1] if is_chained else None, cost))
    for node, (layer, site, rows) in layers.items():
        if node not in chained:
            links.append(Link(site, None, costs.passes(rows, layer.shape[1], _TRANSPOSE, nodes=3)))
    return [*sites, *links]


def _linked(site: Site) -> Site:
    return replace(site, choices=[replace(choice, is_linked=True) for choice in site.choices])


OPENVINO_PLANNER = MachinePlanner(
    ["openvino"],
    Machine(
        RATES,
        [StaticQDQ(kind, saturates=True) for kind in Conditioning],
        [
            quantize.quantize_matmul,
            quantize.quantize_table,
            quantize.quantize_unit,
            quantize.quantize_skip,
        ],
        widens_halves=True,
    ),
    preparation="openvino",
    opset=14,
    backend="openvino",
    kinds=[
        Layers(
            [quantize.quantize_matmul, quantize.quantize_table],
            _matmul_sites,
            matmul_sites.taps,
        ),
        Layers([quantize.quantize_unit], convolutions.sites, convolutions.taps),
    ],
)
