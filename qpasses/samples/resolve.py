"""Find a model's own samples in a recording, or in a file of texts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qpasses.base.errors import UsageError
from qpasses.base.options import Options
from qpasses.model.stored import ModelSource, StoredModel, read
from qpasses.samples.declared import Declared
from qpasses.samples.recorder.reservoir import digest_of
from qpasses.samples.recording import RecordedSession, is_recording, read_recording
from qpasses.samples.sources import Source
from qpasses.samples.texts import is_texts, tokenized


def resolved(options: Options, model: ModelSource) -> Options:
    """Replace each recording and each file of texts by the samples that it holds for the model."""

    def opened(inputs: Sequence[Any]) -> Iterator[Any]:
        for given in inputs:
            if is_recording(given):
                yield from _recorded(Path(given), read(model))
            elif is_texts(given):
                yield from _texts(Path(given), model, options)
            else:
                yield given

    return replace(
        options, inputs=[*opened(options.inputs)], test_inputs=[*opened(options.test_inputs)]
    )


def sessions_of(
    inputs: Sequence[Any], models: Mapping[Path, StoredModel]
) -> dict[Path, list[RecordedSession]]:
    """Give the models that a recorded program loaded, each with its session in each recording.

    A session of a file that is not among them may be of another copy: one with its interface.
    """
    digests = {key: _digest(model) for key, model in models.items()}
    found = defaultdict(list)
    for folder in filter(is_recording, inputs):
        sessions = read_recording(Path(folder))
        recorded = {session.digest for session in sessions}
        for session in sessions:
            same = [key for key in models if digests[key] == session.digest]
            alike = [
                key
                for key, model in models.items()
                if digests[key] not in recorded and _interface(model) == _interface(session)
            ]
            for key in same or [key for key in alike if key.name == session.name] or alike:
                found[key].append(session)
    return dict(found)


def fed_by(inputs: Sequence[Any], model: StoredModel) -> list[str]:
    """Name the other recorded models that read this one's outputs."""
    names = set()
    for folder in filter(is_recording, inputs):
        sessions = read_recording(Path(folder))
        own = {session.digest for session in _likeliest(sessions, model)}
        for other in (session for session in sessions if session.digest not in own):
            if any(step.session in own for steps in other.samples.values() for step in steps):
                names.add(str(other))
    return sorted(names)


def _recorded(folder: Path, model: StoredModel) -> list[Source]:
    sessions = read_recording(folder)
    match _likeliest(sessions, model):
        case []:
            names = ", ".join(map(str, sessions)) or "no model at all"
            raise UsageError(f"{folder} has no samples for {model.label}; it recorded {names}")
        case [session] if not session.samples:
            raise UsageError(f"{folder} has no samples for {session}: {session.why_unsampled}")
        case [session]:
            calls = session.samples.items()
            return [Source(str(file), steps[-1], is_one=True) for file, steps in calls]
        case several:
            raise UsageError(
                f"{folder} recorded {' and '.join(map(str, several))}, and {model.label} could be "
                "either; give it the name of the one that it stands for"
            )


def _likeliest(sessions: Sequence[RecordedSession], model: StoredModel) -> list[RecordedSession]:
    """Give the sessions that the model most resembles, of those whose calls it could take."""
    inputs, outputs = _interface(model)
    fitting = [session for session in sessions if inputs <= set(session.inputs)]
    digest = _digest(model) if fitting[1:] else None

    def likeness(session: RecordedSession) -> tuple[bool, ...]:
        return (
            session.digest == digest,
            inputs == set(session.inputs),
            outputs == set(session.outputs),
            session.name == Path(model.label).name,
        )

    best = max(map(likeness, fitting), default=None)
    return [session for session in fitting if likeness(session) == best]


def _interface(one: StoredModel | RecordedSession) -> tuple[set[str], set[str]]:
    """Name the required inputs, and the outputs."""
    if isinstance(one, RecordedSession):
        return set(one.inputs), set(one.outputs)
    graph = one.proto.graph
    inputs = {value.name for value in graph.input} - {value.name for value in graph.initializer}
    return inputs, {value.name for value in graph.output}


def _digest(model: StoredModel) -> str | None:
    return digest_of(Path(model.label)) if model.path and model.path.is_file() else None


def _texts(file: Path, model: ModelSource, options: Options) -> Iterator[Source]:
    stored = read(model)
    inputs = {one.name: Declared.of(one.name, one.type) for one in stored.proto.graph.input}
    declared = inputs["input_ids"].shape if "input_ids" in inputs else None
    size = (options.input_shapes.get("input_ids") or declared or ("",))[-1]
    length = options.dims.get(size) if isinstance(size, str) else size
    # By its label, since the real path of a model in a Hugging Face cache is among the blobs.
    return tokenized(file, stored.path and Path(stored.label), inputs, length)
