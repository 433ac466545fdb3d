"""Find the rules and targets on offer, and choose those that a run uses."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_loader
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from qpasses.base.errors import RuleError
from qpasses.base.options import OPTIONS, Option, Options
from qpasses.base.text import spelled_right
from qpasses.rewrite.onnxscript_rules import from_onnxscript
from qpasses.rewrite.opsets.upgrade import raise_opset
from qpasses.rewrite.steps import Step
from qpasses.rewrite.target import Narrowing, Target
from qpasses.validation.numerics import Numerics

ENTRY_POINT = "qpasses.rules"
_T = TypeVar("_T")


class Deferred(dict[str, list[str]]):
    """Modules that are imported only if a run may need them, each with its targets' names."""


@dataclass
class Library:
    steps: dict[str, Step] = field(default_factory=lambda: {raise_opset.name: raise_opset})
    """No target lists `raise_opset`: the manager runs it when it is needed."""
    options: dict[str, Option] = field(default_factory=dict)
    """Those that the steps declare."""
    _exported: list[object] = field(default_factory=list)
    _targets: dict[str, Target] = field(default_factory=dict)
    _everywhere: list[Step] = field(default_factory=list)
    _deferred: Deferred = field(default_factory=Deferred)

    @classmethod
    def installed(cls, extras: Collection[object] = (), lazily: bool = False) -> Library:
        """Load what the installed packages register, and these: Python files, steps or targets.

        With `lazily`, a deferred module waits until its target is chosen or a name is missed.
        """
        library = cls()
        entries = entry_points(group=ENTRY_POINT)
        for entry in sorted(entries, key=lambda entry: (entry.name != "builtin", entry.name)):
            try:
                module = entry.load()
            except Exception as error:
                raise RuleError(f"rule package {entry.value}: {error!r}") from error
            library.add(vars(module))
        if extras or not lazily:
            library.load_deferred()
        for number, extra in enumerate(extras, 1):
            is_file = isinstance(extra, str | PathLike)
            library.add(vars(_load(Path(str(extra)))) if is_file else {f"rule_{number}": extra})
        return library

    def add(self, names: Mapping[str, object]) -> None:
        """Take a module's targets. Steps that no target lists run under all of them."""
        for target in names.values():
            if isinstance(target, Target):
                if self._targets.setdefault(target.name, target) is not target:
                    raise RuleError(f"two targets are named {target.name!r}; rename one")
                for step in target.steps:
                    self._register(step)
            elif isinstance(target, Narrowing):
                self._register(target.step)
        self._exported += names.values()
        for deferred in (item for item in names.values() if isinstance(item, Deferred)):
            self._deferred.update(deferred)
        self._declare(names.values())
        self._everywhere += [step for step in _steps_of(names) if self._register(step)]

    def load_deferred(self, target: str | None = None) -> None:
        """Import the module that has this target; failing that, all that are deferred."""
        holding = [module for module, names in self._deferred.items() if target in names]
        for module in holding or list(self._deferred):
            del self._deferred[module]
            self.add(vars(import_module(module)))

    def exported(self, kind: type[_T]) -> list[_T]:
        """List what the packages and files export of one class, such as `Analysis`."""
        return list({id(item): item for item in self._exported if isinstance(item, kind)}.values())

    @property
    def targets(self) -> list[Target]:
        return [self.target(name) for name in self._targets]

    def target(self, name: str) -> Target:
        if name not in self._targets:
            self.load_deferred(name)
        target = self._targets[spelled_right("target", name, self._targets)]
        first, *rest = target.stages or [()]
        # A change of scheme goes before all else, so that the target's steps see its result.
        lossy = [step for step in self._everywhere if step.numerics == Numerics.LOSSY]
        others = [step for step in self._everywhere if step not in lossy]
        return replace(target, stages=[lossy, (*others, *first), *rest])

    def step(self, name: str) -> Step:
        if (name := name.replace("-", "_")) not in self.steps:
            self.load_deferred()
        return self.steps[spelled_right("rule", name, self.steps)]

    def select(self, options: Options) -> Target:
        """Give the chosen target, less the steps that the options rule out."""
        self._check(options)
        only, disabled = set(map(self.step, options.only)), set(map(self.step, options.disable))

        def runs(step: Step) -> bool:
            if step in disabled or (only and step not in only):
                return False
            if options.exact and step.numerics != Numerics.EXACT:
                return False
            return step.when is None or bool(step.when(options))

        return self.target(options.target).keeping(runs)

    def _register(self, step: Step) -> bool:
        """Add a step and its options; say whether it is new."""
        is_new = step.name not in self.steps
        if self.steps.setdefault(step.name, step) is not step:
            raise RuleError(f"two rules are named {step.name!r}; rename one")
        self._declare((step.when, *step.options))
        return is_new

    def _declare(self, items: Iterable[object]) -> None:
        for option in (item for item in items if isinstance(item, Option)):
            if option.name in OPTIONS or self.options.setdefault(option.name, option) is not option:
                raise RuleError(f"two options are named {option.name!r}; rename one")

    def _check(self, options: Options) -> None:
        if options.for_rules.keys() - self.options.keys():
            self.load_deferred()
        for name, value in options.for_rules.items():
            option = self.options[spelled_right("option", name, [*self.options, *OPTIONS])]
            if option.choices and value != option.default:
                spelled_right(name.replace("_", " "), value, option.choices)
            if option.check and value != option.default:
                option.check(options)


def _steps_of(names: Mapping[str, object]) -> Iterator[Step]:
    from onnxscript.rewriter.pattern import RewriteRule, RewriteRuleSet

    adopted = set()
    for name, item in names.items():
        if isinstance(item, Step):
            yield item
        elif isinstance(item, RewriteRule | RewriteRuleSet) and not name.startswith("_"):
            members = item.rules if isinstance(item, RewriteRuleSet) else [item]
            for number, foreign in enumerate(members, 1):
                if foreign not in adopted:
                    adopted.add(foreign)
                    yield from_onnxscript(foreign, f"{name}_{number}" if members[1:] else name)


def _load(path: Path) -> ModuleType:
    loader = SourceFileLoader(f"qpasses_rules_from_{path.stem}", str(path))
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)
    try:
        loader.exec_module(module)
    except Exception as error:
        if isinstance(error, RuleError) and str(error).startswith(f"{path}:"):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        line = "".join([f":{frame.lineno}" for frame in frames if frame.filename == str(path)][-1:])
        raise RuleError(f"{path}{line}: {type(error).__name__}: {error}") from error
    return module
