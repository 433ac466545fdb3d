"""What `qpasses rules` and the manual's catalogue say of each rule."""

from __future__ import annotations

import difflib
import inspect
import json
import textwrap
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypedDict

from qpasses.rewrite.library import Library
from qpasses.rewrite.opsets.upgrade import raise_opset
from qpasses.rewrite.steps import Pass, Rule, Step

EXAMPLES_FILE = "examples.json"
"""Written from the test cases by `qpasses.testing.examples`, in a folder above the rules."""


class Example(TypedDict):
    before: list[str]
    after: list[str]
    declines: list[str]


@dataclass(frozen=True)
class Entry:
    step: Step
    targets: str

    @property
    def example(self) -> Example | None:
        assert isinstance(self.step, Rule | Pass)
        folders = Path(inspect.getfile(self.step.function)).parents
        examples = (_examples(folder).get(self.step.name) for folder in folders)
        return next(filter(None, examples), None)

    @property
    def reason(self) -> str:
        """Give the docstring after its first paragraph."""
        return self.step.doc.partition("\n\n")[2]

    @property
    def diff(self) -> list[str]:
        if (example := self.example) is None:
            return []
        lines = difflib.ndiff(example["before"], example["after"])
        return [line for line in lines if not line.startswith("?")]

    @property
    def declines(self) -> str:
        reasons = example["declines"] if (example := self.example) else []
        return f"Declines when: {'; '.join(reasons)}." if reasons else ""


def entries(library: Library) -> dict[str, Entry]:
    listed = {target.name: {*target.steps, raise_opset} for target in library.targets}

    def targets_of(step: Step) -> str:
        names = [name for name, steps in listed.items() if step in steps]
        others = [name for name in listed if name not in names]
        if len(others) >= len(names):
            return ", ".join(names)
        return f"all but {', '.join(others)}" if others else "all"

    return {name: Entry(step, targets_of(step)) for name, step in sorted(library.steps.items())}


def listing(library: Library) -> str:
    width = max(map(len, library.steps), default=0)
    return "\n".join(
        f"{name:<{width}}  {entry.step.numerics!s:<8}  {entry.targets}"
        for name, entry in entries(library).items()
    )


def explanation(library: Library, name: str) -> str:
    entry = entries(library)[library.step(name).name]
    paragraphs = [
        f"{entry.step.name}: {entry.step.summary}",
        f"Numerics: {entry.step.numerics!s}. Targets: {entry.targets}.",
        "\n".join(entry.diff),
        entry.reason,
        textwrap.fill(entry.declines, 96),
    ]
    return "\n\n".join(filter(None, paragraphs))


@cache
def _examples(folder: Path) -> dict[str, Example]:
    path = folder / EXAMPLES_FILE
    return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
