"""Move codes between int8 and uint8.

`(code + 128) - (zero_point + 128)` is the same number, and the two ranges correspond, so the
shift is exact for any zero point as long as everything in a region moves at once.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx_ir import DataType, Value

from qpasses.graph.quantization import flipped
from qpasses.rewrite import EXACT, Builder, Const, Editor, graph_pass
from qpasses_rules.qdq.recoding import Conversion, node_order, recode
from qpasses_rules.qdq.regions import Region, regions

INT8, UINT8 = DataType.INT8, DataType.UINT8


def _flipped_at_run_time(b: Builder, codes: Value) -> Value:
    offset, other = (128, UINT8) if codes.dtype == INT8 else (-128, INT8)
    return b.Cast(b.Add(b.Cast(codes, to=DataType.INT32), offset), to=other)


FLIP = Conversion(flipped)
FLIP_WITH_BRIDGES = Conversion(flipped, bridge=_flipped_at_run_time)


@graph_pass(numerics=EXACT)
def symmetric_uint8_to_int8(editor: Editor) -> None:
    """Turn uint8 with zero point 128 into int8 with zero point 0, data and zero point together."""
    shift_regions(editor, UINT8, _is_symmetric)


def shift_regions(
    editor: Editor, source: DataType, wanted: Callable[[Region], bool], convert: Conversion = FLIP
) -> None:
    """Give each wanted region of the source type the other 8-bit type, where that can be done."""
    order = node_order(editor)
    for region in regions(order, source):
        if wanted(region):
            recode(editor, region, order, convert)


def _is_symmetric(region: Region) -> bool:
    zero_points = [Const.of(point) for point in region.zero_points()]
    return bool(zero_points) and all(point and point.is_all(128) for point in zero_points)
