"""`--evaluate`: get the user's own score for a model or a folder."""

from __future__ import annotations

import math
import os
import shlex
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from qpasses.base import progress
from qpasses.base.errors import UsageError
from qpasses.base.options import Options
from qpasses.report.data import Report

_PLACEHOLDER = "{}"


class Evaluation:
    """Scores the original, and then each set of plans once."""

    def __init__(self, options: Options) -> None:
        self._evaluate, self._max_drop = options.evaluate, options.max_drop or 0
        self._words = _words(self._evaluate) if isinstance(self._evaluate, str) else []
        self._original = self._latest = math.nan
        self._scores: dict[str, float] = {}

    def begin(self, original: Path) -> None:
        self._original = self._score(original)
        if not math.isfinite(self._original):
            raise UsageError(f"--evaluate gives {self._original} for the original, not a score")

    def passes(self, plans: str, staged: Callable[[], AbstractContextManager[Path]]) -> bool:
        """Say whether the models at hand score well enough. `plans` tells them from others."""
        if plans not in self._scores:
            with staged() as path:
                self._scores[plans] = self._score(path)
        self._latest = self._scores[plans]
        drop = self._original - self._latest
        is_within = drop <= self._max_drop or math.isclose(drop, self._max_drop)
        return is_within and math.isfinite(drop)

    def to_report(self) -> Report:
        return {
            "original": self._original,
            "result": self._latest,
            "max_drop": self._max_drop,
            "trials": [score if math.isfinite(score) else None for score in self._scores.values()],
        }

    def __str__(self) -> str:
        return f"the score falls from {self._original:g} to {self._latest:g}"

    def _score(self, path: Path) -> float:
        progress.doing("evaluating")
        evaluate = self._evaluate
        given = evaluate(str(path)) if callable(evaluate) else _last_line(self._words, path)
        try:
            return float(given)
        except (TypeError, ValueError) as error:
            raise UsageError(f"--evaluate must end with a score, and gave {given!r}") from error


def _words(command: str) -> list[str]:
    try:  # On Windows a backslash is part of a path.
        words = shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
    except ValueError as error:
        raise UsageError(f"--evaluate cannot be split into words: {error}") from error
    if not any(_PLACEHOLDER in word for word in words):
        raise UsageError(f"--evaluate needs a {_PLACEHOLDER} where the model's path goes")
    return words


def _last_line(words: list[str], path: Path) -> str:
    """The path goes in after the split and meets no shell. It is absolute, so it is no flag."""
    command = [word.replace(_PLACEHOLDER, str(path.absolute())) for word in words]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise UsageError(f"--evaluate cannot run {command[0]}: {error.strerror}") from error
    if done.returncode:
        cause = "".join(done.stderr.strip().splitlines()[-1:]) or "it says no more"
        raise UsageError(f"--evaluate exits with {done.returncode} on {path}: {cause}")
    return "".join(done.stdout.strip().splitlines()[-1:])
