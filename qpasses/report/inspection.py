"""What `inspect` finds, on a terminal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter

from qpasses.base.text import printable
from qpasses.report.data import Report


def render(report: Report) -> str:
    title = "{model}: {nodes:,} nodes, {bytes:,} bytes, opset {opset}".format(**report)
    lines = [title]
    for section in (_scheme, _bytes, _layers, _saturation, _blockers):
        if found := list(section(report)):
            lines += ["", found[0], *(f"  {line}" for line in found[1:])]
    return "\n".join(map(printable, lines))


def _scheme(report: Report) -> Iterator[str]:
    yield f"Quantization: {', '.join(report['scheme']['styles']) or 'none'}"
    for kind in report["scheme"]["tensors"]:
        symmetry = "symmetric" if kind["symmetric"] else "asymmetric"
        traits = ", ".join(filter(None, (kind["type"], kind["granularity"], symmetry)))
        yield f"{kind['count']:>5,} {kind['role']:<11}{traits}"


def _bytes(report: Report) -> Iterator[str]:
    if total := sum(report["bytes_by_type"].values()):
        yield "Constants by type:"
        for name, size in report["bytes_by_type"].items():
            yield f"{name:<15}{size:>15,} bytes{size / total:>8.1%}"


def _layers(report: Report) -> Iterator[str]:
    if report["layers"]:
        yield "Layers in onnxruntime's integer kernels: {integer_layers} of {layers}".format(
            **report
        )
        yield from _grouped(report["float_layers"], "{op} {reason}".format_map)


def _saturation(report: Report) -> Iterator[str]:
    if report["integer_layers"]:
        exposed = report["saturation"]
        yield f"Layers that can saturate on x86 without VNNI: {len(exposed) or 'none'}"
        if worst := max(exposed, key=itemgetter("worst_case"), default=None):
            yield "at worst {worst_case:.3g} times its own rounding noise, in {node}".format(
                **worst
            )
            yield "that takes every activation at its largest code; real ones lose less"
            yield "`optimize` measures the loss on samples before it puts a layer on this kernel"
            yield "where the quantizer did so, reduce_range or uint8 weights avoid it"


def _blockers(report: Report) -> Iterator[str]:
    if "target" in report:
        count = len(report["blockers"])
        yield f"Nodes that target {report['target']} cannot run: {count or 'none'}"
        yield from _grouped(report["blockers"], _verdict)


def _verdict(blocker: Report) -> str:
    why = f": {blocker['refusal']}" if blocker["refusal"] else ""
    outlook = "can be lowered" if blocker["lowerable"] else f"cannot be lowered{why}"
    return f"{blocker['op']} {blocker['reason']}; {outlook}"


def _grouped(entries: Iterable[Report], sentence: Callable[[Report], str]) -> Iterator[str]:
    """The nodes of which the same is said, as a count and an example."""
    groups = defaultdict(list)
    for entry in entries:
        groups[sentence(entry)].append(entry["node"])
    for said, nodes in groups.items():
        yield f"{len(nodes):>5,} {said}"
        yield f"        {'such as ' if nodes[1:] else ''}{nodes[0]}"
