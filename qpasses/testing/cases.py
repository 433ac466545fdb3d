"""The case file: `<rule name>.onnxtxt`, holding any number of these.

    # case: what it shows
    # opset: 13                      optional; 21 by default
    # options: {"float8": "e5m2"}    optional; keywords of `Options`, as JSON
    g (float[4] x) => (float[4] y) { ... }
    # becomes                        then the nodes of the result
    # refused: the guard's reason    or this; or `# unchanged` where nothing should match

An initializer written `int8[64,32] w = {...}` is filled with seeded random values, all positive
if its name has `scale` in it.
"""

from __future__ import annotations

import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from qpasses.base.options import StrPath

DEFAULT_OPSET = 21

_CASE = re.compile(
    r"# case: (?P<title>.*)\n"
    r"(?:# opset: (?P<opset>\d+)\n)?"
    r"(?:# options: (?P<options>.*)\n)?"
    r"(?P<graph>(?s:.*?))"
    r"^# (?:becomes\n?(?P<after>(?s:.*))|refused: (?P<refusal>.*)|unchanged)",
    re.MULTILINE,
)
_ELIDED = re.compile(r"(\w+)\[([\d, ]+)\] (\w+) = \{\.\.\.\}")


@dataclass(frozen=True)
class Case:
    path: Path
    title: str
    graph: str
    opset: int
    options: dict[str, Any]
    after: str | None
    """None if the rule must leave the model alone."""
    refusal: str | None

    @property
    def rule(self) -> str:
        return self.path.stem

    def model(self) -> onnx.ModelProto:
        return parse_model(self.graph, self.opset)

    def __str__(self) -> str:
        return f"{self.rule}: {self.title}"


def load_cases(location: StrPath) -> list[Case]:
    """The cases of one file, or of every case file under a folder."""
    root = Path(location)
    paths = sorted(root.rglob("*.onnxtxt")) if root.is_dir() else [root]
    return [parse_case(path, text) for path in paths for text in split_cases(path)]


def split_cases(path: Path) -> list[str]:
    return re.split(r"^(?=# case: )", path.read_text(encoding="utf-8"), flags=re.MULTILINE)[1:]


def parse_case(path: Path, text: str) -> Case:
    if (found := _CASE.match(text)) is None:
        raise ValueError(f"{path}: {text.splitlines()[0]!r} has no `# becomes` or `# refused:`")
    return Case(
        path,
        found["title"],
        found["graph"],
        opset=int(found["opset"] or DEFAULT_OPSET),
        options=json.loads(found["options"] or "{}"),
        after=found["after"] and found["after"].strip(),
        refusal=found["refusal"],
    )


def parse_model(graph: str, opset: int = DEFAULT_OPSET) -> onnx.ModelProto:
    """A model from a graph in ONNX text syntax, importing every domain that the text uses."""
    domains = sorted(set(re.findall(r"= *([a-z][\w.]*)\.\w+ *[<(]", graph)))
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    ir_version = max(8, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    header = f"<ir_version: {ir_version}, opset_import: [{imports}]>\n"
    model = onnx.parser.parse_model(header + _ELIDED.sub(r"\1[\2] \3 = {0}", graph))
    elided = {name for _, _, name in _ELIDED.findall(graph)}
    for tensor in model.graph.initializer:
        if tensor.name in elided:
            tensor.CopyFrom(_random_like(tensor))
    return model


def _random_like(tensor: onnx.TensorProto) -> onnx.TensorProto:
    """Integers span their type, or 16 bits if it is wider; floats are 0.25 to 1 in size."""
    rng = np.random.default_rng(zlib.crc32(tensor.name.encode()))
    dtype, shape = ir.DataType(tensor.data_type), tuple(tensor.dims)
    if dtype.is_integer():
        low, high = max(int(dtype.min), -(2**15)), min(int(dtype.max), 2**16 - 1)
        drawn: Any = rng.integers(low, high, shape, endpoint=True)
    else:
        signs = 1 if "scale" in tensor.name else rng.choice([-1, 1], shape)
        drawn = rng.uniform(0.25, 1, shape) * signs
    return onnx.numpy_helper.from_array(drawn.astype(dtype.numpy()), tensor.name)
