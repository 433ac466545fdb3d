"""What reports and `inspect` say of how onnxruntime would run a model."""

from typing import Any

from onnx_ir import DataType, Graph

from qpasses.graph.operators import operator
from qpasses.rewrite import Analysis
from qpasses_rules.targets.onnxruntime.analysis import saturation
from qpasses_rules.targets.onnxruntime.analysis.layers import Layer, layers


def _count_layers(graph: Graph) -> dict[str, Any]:
    found = layers(graph)
    return {
        "layers": len(found),
        "integer_layers": sum(layer.integer for layer in found),
        "quantized_layers_in_float": sum(layer.quantized and not layer.integer for layer in found),
    }


def _list_layers(graph: Graph) -> dict[str, Any]:
    """List those in float, and those whose weights alone show that they could saturate."""
    exposed = (
        product for product in saturation.products(graph) if product.stored.dtype == DataType.INT8
    )
    return {
        "float_layers": [_float_layer(layer) for layer in layers(graph) if not layer.integer],
        "saturation": [
            {
                "node": product.layer.name,
                "op": operator(product.layer.node),
                "worst_case": product.worst_case,
            }
            for product in exposed
            if product.worst_case > saturation.TOLERANCE
        ],
    }


def _float_layer(layer: Layer) -> dict[str, Any]:
    if layer.quantized:
        reason = "is quantized, but onnxruntime finds no integer kernel for it"
    else:
        reason = "has only its weight quantized" if layer.quantized_weight else "is not quantized"
    return {"node": layer.name, "op": operator(layer.node), "reason": reason}


LAYER_CENSUS = Analysis(_count_layers, _list_layers)
