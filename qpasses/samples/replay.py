"""Run recorded calls again, each fed by what the graphs that are under test gave before it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from qpasses.base import progress
from qpasses.runtime.client import Mode, Runtime
from qpasses.runtime.program import Program
from qpasses.samples.given import GivenSamples
from qpasses.samples.recording import RecordedSession, Step
from qpasses.samples.sources import Source

HELD_OUT = 0.25
"""The last part of a recording. No graph calibrates on it, unless it has --test-inputs."""
_MOST_CALLS, _MOST_WORK = 4096, 2e10
"""Of one replay: calls, and calls times weights. Episodes are taken until either is reached."""

_Made = tuple[tuple[str, int], str]
"""A step, and one of its outputs."""


class Replay:
    """The episodes that lead to the samples of some graphs.

    Tokens and other inputs stay as they were recorded (teacher forcing), so outputs can be
    compared call by call. What a graph that is not among these gave stays as recorded, too.
    """

    def __init__(
        self,
        sessions: Mapping[Path, Sequence[RecordedSession]],
        programs: Mapping[Path, Program],
        last: float = 1.0,
    ) -> None:
        """`last` is the part of each graph's samples to take."""
        self._keys = {one.digest: key for key, own in sessions.items() for one in own}
        steps: dict[tuple[str, int], Step] = {}
        for key, own in sessions.items():
            episodes = [episode for one in own for episode in one.samples.values()]
            episodes = episodes[int(len(episodes) * (1 - last)) :]
            most = min(_MOST_CALLS, _MOST_WORK / (programs[key].weights + 1)) + len(steps)
            for episode in _in_any_order(episodes):
                if len(steps) < most:
                    steps |= {step.id: step for step in episode if step.session in self._keys}
        self._steps, self._links = self._runnable([steps[at] for at in sorted(steps)], programs)
        self.graphs = list(dict.fromkeys(self._keys[step.session] for step in self._steps))
        """Those that feed another graph or themselves, or are fed so."""

    def __len__(self) -> int:
        return len(self._steps)

    def _runnable(
        self, steps: list[Step], programs: Mapping[Path, Program]
    ) -> tuple[list[Step], dict[tuple[str, int], dict[str, _Made]]]:
        """Give the steps that are linked, and their links. --outputs may have cut some away."""
        made: set[_Made] = set()
        links = {}
        for step in steps:
            own = {name: ((step.id[0], k.step), k.output) for name, k in step.links.items()}
            own = {name: source for name, source in own.items() if source in made}
            if all(name in own or name in step.files for name in step.links):
                links[step.id] = own
                made |= {(step.id, name) for name in programs[self._keys[step.session]].outputs}
        read = {source for own in links.values() for source, _ in own.values()}
        return [step for step in steps if step.id in read or links.get(step.id)], links

    def run(
        self, programs: Mapping[Path, Program], runtime: Runtime
    ) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Yield the graph and the outputs of each call."""
        readers = Counter(source for own in self._links.values() for source in own.values())
        values: dict[_Made, Any] = {}
        with ExitStack() as stack:
            sessions = {
                key: stack.enter_context(runtime.load(programs[key], Mode.DEPLOYED))
                for key in self.graphs
            }
            for step in progress.counted(self._steps, "replaying"):
                key, links = self._keys[step.session], self._links[step.id]
                feeds = {name: step[name] for name in step if name not in links}
                for name, source in links.items():
                    readers[source] -= 1
                    value = values[source] if readers[source] else values.pop(source)
                    shape = step.links[name].shape
                    feeds[name] = value.reshape(shape) if value.size == np.prod(shape) else value
                (sample,) = GivenSamples([Source("a replayed call", feeds, True)], programs[key])
                outputs = sessions[key].run(sample)
                values |= {(step.id, k): v for k, v in outputs.items() if readers[step.id, k]}
                yield key, outputs


def _in_any_order(episodes: list[list[Step]]) -> list[list[Step]]:
    """Shuffle, so that any first few are well spread."""
    return [episodes[at] for at in np.random.default_rng(0).permutation(len(episodes))]
