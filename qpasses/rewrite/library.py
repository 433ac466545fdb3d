"""Find the installed rules and targets, and choose those that a run uses."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from importlib.metadata import entry_points
from types import ModuleType

from qpasses.errors import UsageError
from qpasses.numerics import Numerics
from qpasses.options import Options
from qpasses.rewrite.steps import Step
from qpasses.rewrite.target import Target

ENTRY_POINT = "qpasses.rules"


@dataclass
class Library:
    targets: dict[str, Target] = field(default_factory=dict)
    steps: dict[str, Step] = field(default_factory=dict)

    @classmethod
    def installed(cls) -> Library:
        library = cls()
        for entry in entry_points(group=ENTRY_POINT):
            library.add(entry.load())
        return library

    def add(self, module: ModuleType) -> None:
        for item in vars(module).values():
            if isinstance(item, Target):
                self.targets[item.name] = item
                self.steps.update((step.name, step) for step in item.steps)

    def target(self, name: str) -> Target:
        return self.targets[_spelled_right("target", name, self.targets)]

    def step(self, name: str) -> Step:
        return self.steps[_spelled_right("rule", name.replace("-", "_"), self.steps)]

    def select(self, options: Options) -> Target:
        """The chosen target, less the steps that the options rule out."""
        only, disabled = set(map(self.step, options.only)), set(map(self.step, options.disable))

        def runs(step: Step) -> bool:
            if step in disabled or (only and step not in only):
                return False
            if options.exact and step.numerics != Numerics.EXACT:
                return False
            return step.when is None or bool(step.when(options))

        target = self.target(options.target)
        return replace(target, stages=[list(filter(runs, stage)) for stage in target.stages])


def _spelled_right(kind: str, name: str, choices: Collection[str]) -> str:
    if name in choices:
        return name
    nearest: Iterable[str] = get_close_matches(name, choices, n=1)
    advice = "".join(f"did you mean {one}?" for one in nearest) or "`qpasses rules` lists them"
    raise UsageError(f"there is no {kind} named {name!r}; {advice}")
