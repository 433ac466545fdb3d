"""The README's chart: a bar for our speed-up on each model, and a thin one for the best peer's."""

from collections.abc import Mapping
from xml.etree.ElementTree import tostring

from qpasses.report.page.markup import svg, tag

_LEFT, _TOP, _BARS_WIDTH, _ROW = 120, 52, 480, 26
_OURS, _PEERS, _INK = "#2458c6", "#98a2b3", "#1d2430"


def chart(speedups: Mapping[str, tuple[float, float]]) -> str:
    unit = _BARS_WIDTH / max(ours for ours, _ in speedups.values())
    width, height = _LEFT + _BARS_WIDTH + 60, _TOP + _ROW * len(speedups) + 24
    marks = [
        tag("rect", width=width, height=height, fill="white"),
        tag("text", "Speed on onnxruntime, over the original's", x=_LEFT, y=18, font_weight="bold"),
        tag("text", "■ qpasses", x=_LEFT, y=38, fill=_OURS),
        tag("text", "■ best of onnxsim, onnxslim, onnxscript", x=_LEFT + 90, y=38, fill="#667085"),
    ]
    ranked = sorted(speedups.items(), key=lambda item: -item[1][0])
    for row, (name, (ours, peer)) in enumerate(ranked):
        y, end = _TOP + row * _ROW, round(ours * unit)
        marks += [
            tag("text", name, x=_LEFT - 8, y=y + 14, text_anchor="end"),
            tag("rect", x=_LEFT, y=y, width=end, height=13, fill=_OURS),
            tag("rect", x=_LEFT, y=y + 14, width=round(peer * unit), height=6, fill=_PEERS),
            tag("text", f"{ours:.2f}x", x=_LEFT + end + 6, y=y + 11),
        ]
    one = round(_LEFT + unit)
    marks.append(tag("line", x1=one, x2=one, y1=_TOP - 4, y2=height - 22, stroke=_INK))
    marks.append(tag("text", "1x", x=one, y=height - 8, text_anchor="middle"))
    group = tag("g", *marks, fill=_INK, font_family="sans-serif", font_size=13)
    picture = svg(width, height, "speed-up by model", group)
    picture.set("xmlns", "http://www.w3.org/2000/svg")
    return tostring(picture, encoding="unicode") + "\n"
