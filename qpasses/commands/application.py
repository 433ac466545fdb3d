"""Quantize the graphs of one application, so that the budget holds for them together.

Each graph is planned alone, for a share of its budget. A replay of the recorded program then
shows what the errors come to when graphs feed each other, and the shares of those at fault are
cut until the budget holds. With `--evaluate`, all shares are then scaled to fit the user's score.
"""

from __future__ import annotations

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

from qpasses.base import progress
from qpasses.base.errors import MismatchError
from qpasses.base.options import Options, StrPath
from qpasses.commands.evaluation import Evaluation
from qpasses.commands.job import Job, Result
from qpasses.commands.optimize import opened, timed
from qpasses.commands.outcome import Outcome
from qpasses.commands.pipeline import Pipeline
from qpasses.commands.planning import Planning, blaming, planner_for, report_of
from qpasses.commands.replaying import Replayed, ReplayJudge, Standard
from qpasses.metrics.outputs import Distances
from qpasses.model.staging import Staging
from qpasses.model.stored import ModelSource, read
from qpasses.report.data import Report
from qpasses.runtime.copies import program_of
from qpasses.samples.given import GivenSamples
from qpasses.samples.replay import HELD_OUT, Replay
from qpasses.samples.resolve import resolved, sessions_of

_LOSSLESS = 1e-12
"""A share that only a model with no layer quantized is within."""
_FIRST_SHARE = 0.5
"""Of a graph that others feed. An output rarely takes much error from more than two graphs."""
_ROUNDS = 4
"""Of cutting shares. If the budget still does not hold, those at fault stay float."""
_AIM = 0.8
"""Of the budget. Errors add up only roughly, and one more round costs more than this does."""
_SPARED = 0.55
"""Graphs that between them take this little keep their plans, and the worst one makes room."""
_LEAST_CUT = 0.01
"""Of a share in one round: beyond the budget, error can grow much faster than its cause."""
_LOOSER, _TIGHTER = (16, 4), (1 / 4, 1 / 16, 1 / 100)
"""Scales of the shares for a score to choose from. Two trials bisect either list."""

_Staged = AbstractContextManager[Path]


class Graph:
    """One graph, with the model that was last made for it."""

    outcome: Outcome
    account: Report

    def __init__(self, source: ModelSource, pipeline: Pipeline) -> None:
        self._pipeline, self.share = pipeline, 0.0
        self._made: dict[float, tuple[Outcome, Report]] = {}
        self.original = opened(source, pipeline.job)

    @cached_property
    def planning(self) -> Planning:
        with blaming(f"{self.original.label} fails on --inputs"):
            return Planning(self.original, self._pipeline)

    @property
    def spent(self) -> float:
        """The share of its budget that the model uses by itself."""
        return self.planning.budget.spent(self.outcome.distances or Distances())

    def plan(self, share: float) -> None:
        """Make the fastest model within the share, unless that has been made before."""
        if share not in self._made:
            with blaming("a sample fails while the model is calibrated or tried"):
                self._made[share] = self.planning.within(share)
        self.share, (self.outcome, self.account) = share, self._made[share]

    @contextmanager
    def written(self, output: StrPath | None) -> Iterator[Result]:
        """Give the result. It moves to `output` only if the block ends without an error."""
        job = self._pipeline.job
        staging = Staging(output, self.original, job.options.external_data, job.reserved)
        try:
            progress.doing("writing")
            staging.write(self.outcome.model)
            self.original.check_unchanged()
            outcome = replace(self.outcome, model=read(staging.path))
            # A stack is one sample to other commands, but many to this one.
            given = GivenSamples(job.options.inputs, program_of(self.original), needs_many=True)
            first = replace(job, options=replace(job.options, inputs=[given[0]]))
            report = report_of(outcome, self.account) | timed(outcome, first)
            yield Result(report, staging, self.original)
            staging.commit()
        except BaseException:
            staging.discard()
            raise


class Application:
    """Leaving the block removes each model that was not written."""

    def __init__(self, job: Job, naming: Callable[[Path], AbstractContextManager[None]]) -> None:
        """`naming` puts a graph's name to an error."""
        planner_for(job)  # This checks the target, before any work.
        self.graphs: dict[Path, Graph] = {}
        self._job, self._naming, self._stack = job, naming, ExitStack()
        self._evaluation = None if job.options.evaluate is None else Evaluation(job.options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add(self, key: Path, source: ModelSource, options: Options) -> Graph:
        with self._naming(key):
            job = replace(self._job, options=resolved(options, source))
            pipeline = self._stack.enter_context(Pipeline(job, None, measures_deployed=False))
            self.graphs[key] = Graph(source, pipeline)
        return self.graphs[key]

    def plan(self, original: _Staged, on_trial: Callable[[], _Staged]) -> Report:
        """Settle on a model for each graph, and give the report's `replay` and `evaluation`.

        The arguments give a path to score: the original's, and that of the models at hand.
        """
        for key, graph in self.graphs.items():
            with self._naming(key):
                _ = graph.planning  # This checks the samples of all, before any long work.
        if evaluation := self._evaluation:
            with original as path:
                evaluation.begin(path)
        linked = self._replay.graphs
        for key, graph in self.graphs.items():
            self._plan(key, _FIRST_SHARE if key in linked and linked[1:] else 1)
            if key not in linked and not evaluation:
                del graph.planning  # Its calibration is large, and is not needed again.
        replayed = self._hold_together() if linked else None
        report = {}
        if evaluation:
            self._fit_score(evaluation, on_trial)
            report["evaluation"] = evaluation.to_report()
            replayed = self._replayed(*linked) if linked and self._has_budget else None
        return report | ({"replay": replayed.to_report()} if replayed else {})

    def _plan(self, key: Path, share: float) -> None:
        with self._naming(key):
            self.graphs[key].plan(max(share, _LOSSLESS))
        gc.collect()  # The command runs with the collector off, and graphs are cycles.

    @cached_property
    def _replay(self) -> Replay:
        options = self._job.options
        originals = {key: graph.original for key, graph in self.graphs.items()}
        tests = sessions_of(options.test_inputs, originals)
        sessions = tests or sessions_of(options.inputs, originals)
        programs = {key: program_of(originals[key]) for key in sessions}
        return Replay(sessions, programs, 1 if tests else HELD_OUT)

    @cached_property
    def _judge(self) -> ReplayJudge:
        graphs = {key: self.graphs[key] for key in self._replay.graphs}
        originals = {key: graph.original for key, graph in graphs.items()}
        standards = {
            key: Standard(graph.planning.budget, graph.planning.measure)
            for key, graph in graphs.items()
        }
        return ReplayJudge(self._replay, originals, standards, self._job.runtime)

    def _replayed(self, *quantized: Path) -> Replayed:
        return self._judge.judge({key: self.graphs[key].outcome.model for key in quantized})

    def _hold_together(self) -> Replayed:
        """Cut the shares of the linked graphs until a replay is within the budget."""
        linked, rounds = self._replay.graphs, 0
        while (replayed := self._replayed(*linked)).spent > 1:
            if all(self.graphs[key].share == _LOSSLESS for key in linked):
                key, miss = next(iter(replayed.misses.items()))
                raise MismatchError(f"{key}: even with the safest plan, {miss}")
            rounds += 1
            worst = max(linked, key=replayed.spent_at)
            alone = {k: self._replayed(k).spent_at(worst) if linked[1:] else 1 for k in linked}
            cuts = _cuts(alone, replayed.spent)
            for key in linked if rounds > _ROUNDS + 1 else cuts:
                used = min(self.graphs[key].share, self.graphs[key].spent)
                self._plan(key, used * cuts[key] if rounds <= _ROUNDS else 0)
        return replayed

    def _fit_score(self, evaluation: Evaluation, on_trial: Callable[[], _Staged]) -> None:
        """Keep the loosest plans that score well enough."""
        shares, linked = {key: one.share for key, one in self.graphs.items()}, self._replay.graphs

        def passes(scale: float) -> bool:
            for key, share in shares.items():
                self._plan(key, share * scale)
            if linked and self._has_budget and self._replayed(*linked).spent > 1:
                return False
            plans = repr([graph.account["layers"] for graph in self.graphs.values()])
            return evaluation.passes(plans, on_trial)

        scales, fallback = (() if self._has_budget else _LOOSER, 1) if passes(1) else (_TIGHTER, 0)
        if not passes([*scales, fallback][bisect_left(scales, True, key=passes)]):
            raise MismatchError(
                f"even with the safest plan, {evaluation}; raise --max-drop, or make the "
                "score the same in every run"
            )
        for graph in () if self._has_budget else self.graphs.values():
            graph.account = {k: v for k, v in graph.account.items() if k != "budget"}

    @property
    def _has_budget(self) -> bool:
        """Say whether a budget must hold. The default one gives way to the user's own score."""
        options = self._job.options
        return options.evaluate is None or (options.min_snr, options.max_kl) != (None, None)


def _cuts(alone: dict[Path, float], together: float) -> dict[Path, float]:
    """Give a factor for each graph that does more than its part of the harm (water-filling).

    `alone` is what a replay spends with only that graph quantized.
    """
    synergy = max(together / (sum(alone.values()) or together), 1)
    room, cuts = _AIM, {}
    for done, key in enumerate(sorted(alone, key=alone.__getitem__)):
        harm, allowed = alone[key] * synergy, room / (len(alone) - done)
        if harm <= room - (_AIM - _SPARED):
            allowed = harm
        if harm > allowed:
            cuts[key] = max(allowed / harm, _LEAST_CUT)
        room -= min(harm, allowed)
    return cuts or dict.fromkeys(alone, _AIM / together)
