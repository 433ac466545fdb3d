"""What each command does with its arguments. Each imports what it needs when it runs."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from qpasses.base import progress
from qpasses.base.errors import QpassesError, UsageError
from qpasses.base.options import Options
from qpasses.base.text import printable
from qpasses.cli.config import DEFAULT_FILE, Config
from qpasses.cli.parser import build_parser
from qpasses.commands import api
from qpasses.report import files

if TYPE_CHECKING:
    from qpasses.report.data import Report

Arguments: TypeAlias = dict[str, Any]

_NO_KEYWORDS = (
    "command", "model", "output", "candidate", "report", "quiet", "config", "trace", "why",
)  # fmt: skip


def write_model(words: list[str]) -> None:
    """Run `optimize` or `quantize`. Rules declare some of their flags, so those load first."""
    if {"-h", "--help"}.intersection(words):
        from qpasses.rewrite.library import Library

        build_parser(Library.installed(Config.of(words).rule_files).options.values()).parse_args(
            words
        )
    with api.started() as runtime:  # Constant folding needs it too, so even without validation.
        from qpasses.commands.folders import rewritten
        from qpasses.commands.job import Job
        from qpasses.report.trace import Trace
        from qpasses.rewrite.library import Library

        config = Config.of(words)
        library = Library.installed(config.rule_files, lazily=words[0] == "optimize")
        parser = build_parser(library.options.values())
        arguments = config.arguments(parser) | parser.arguments(words)
        options = Options.of(arguments["command"], **_keywords(arguments))
        explained = [library.step(name).name for name in arguments.get("why", ())]
        trace = Trace(sys.stderr, "trace" in arguments, explained)
        job = Job(options, library, runtime, [trace], arguments.get("report", ()))
        with (
            _reporting(arguments, _summary) as publish,
            rewritten(arguments["command"], arguments["model"], arguments["output"], job) as result,
        ):
            publish(result.report)


def record(arguments: Arguments) -> int:
    """Run the user's program, and give its exit code. All that we say goes to stderr."""
    from qpasses.commands.record import run_recorded, summary

    status = run_recorded(arguments["samples"], arguments["program"])
    try:
        lines = [] if "quiet" in arguments else summary(arguments["samples"])
    except QpassesError as error:
        lines = [str(error)]
    for line in lines:
        print(f"qpasses: {printable(line)}", file=sys.stderr)
    return status


def _check_pair(arguments: Arguments) -> None:
    check = api.verify if arguments["command"] == "verify" else api.compare
    with _reporting(arguments, _summary) as publish:
        publish(check(arguments["model"], arguments["candidate"], **_keywords(arguments)).report)


def _inspect(arguments: Arguments) -> None:
    from qpasses.report.inspection import render

    with _reporting(arguments, render) as publish:
        publish(api.inspect(arguments["model"], **_keywords(arguments)))


def _rules(arguments: Arguments) -> None:
    from qpasses.report import catalogue
    from qpasses.rewrite.library import Library

    library, name = Library.installed(arguments.get("rules", ())), arguments.get("name")
    print(catalogue.explanation(library, name) if name else catalogue.listing(library))


READING: dict[str, Callable[[Arguments], None]] = {
    "verify": _check_pair,
    "compare": _check_pair,
    "inspect": _inspect,
    "rules": _rules,
}


def _keywords(arguments: Arguments) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in _NO_KEYWORDS}


@contextmanager
def _reporting(
    arguments: Arguments, render: Callable[[Report], str]
) -> Iterator[Callable[[Report], None]]:
    """Give the function that writes the report files. A failure's report is written too.

    The terminal hears of it last, when all else is done.
    """
    paths = arguments.get("report", ())
    _check_overwrites(arguments)
    for path in paths:
        files.check_writable(path)
    published: list[Report] = []

    def publish(report: Report) -> None:
        published.append(report)
        for path in paths:
            files.write(path, report)

    def show() -> None:
        if "quiet" not in arguments and (text := render(published[-1])):
            print(text)

    is_silent = arguments.keys() & {"quiet", "trace", "why"}  # A trace shares the stream.
    try:
        with nullcontext() if is_silent else progress.shown_on(sys.stderr):
            yield publish
    except QpassesError as error:
        if error.report is not None:
            publish(error.report | {"error": str(error)})
            show()
        raise
    show()


def _check_overwrites(arguments: Arguments) -> None:
    """Refuse to write a file that the run reads. Only OUT may be IN."""
    from qpasses.model.destination import data_files, is_same_file
    from qpasses.model.folders.folder import Folder

    reports, output = arguments.get("report", []), arguments.get("output")
    config = arguments.get("config", DEFAULT_FILE)
    sources = [
        config,
        *(p for key in ("inputs", "test_inputs", "rules") for p in arguments.get(key, ())),
    ]
    sources += (
        file for path in map(Path, [*sources]) if path.is_dir() for file in path.rglob("*.np[yz]")
    )
    if output and any(is_same_file(output, source) for source in sources):
        raise UsageError(f"{output} is a file that this run reads; name another OUT")
    if reports:
        models = [arguments[key] for key in ("model", "output", "candidate") if key in arguments]
        sources += [*models, *(data for model in models for data in data_files(Path(model)))]
        if output and Path(models[0]).is_dir():
            entries = Folder.read(models[0], without=output).entries
            sources += [Path(folder, entry) for folder in models for entry in entries]
    for path in reports:
        if any(is_same_file(path, source) for source in sources):
            raise UsageError(
                f"--report {path} would overwrite a model or another input; name another file"
            )


def _summary(report: Report) -> str:
    from qpasses.report import application
    from qpasses.report.terminal import render

    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    color = sys.stdout.isatty() and not is_plain
    verdicts = list(map(printable, application.verdicts(report)))
    if "graphs" not in report:
        return "\n".join([render(report, color), *verdicts])
    graphs = [f"{printable(name)}\n{render(own, color)}" for name, own in report["graphs"].items()]
    return "\n\n".join([*graphs, *map(printable, report["remarks"]), "\n".join(verdicts)]).rstrip()
