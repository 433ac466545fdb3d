"""What each command does with its arguments. Each imports what it needs when it runs."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from qpasses import progress
from qpasses.cli.config import DEFAULT_FILE
from qpasses.cli.deferred import import_leanly
from qpasses.errors import QpassesError, UsageError
from qpasses.options import Options
from qpasses.report import files
from qpasses.runtime.client import Runtime

if TYPE_CHECKING:
    from qpasses.report.data import Report
    from qpasses.rewrite.library import Library

Arguments: TypeAlias = dict[str, Any]


def optimize(arguments: Arguments) -> None:
    with Runtime() as runtime:
        runtime.start()  # Constant folding needs it too, so even without validation.
        import_leanly()
        from qpasses import optimizer
        from qpasses.report.trace import Trace

        options = Options(**_keywords(arguments))
        trace = Trace(sys.stderr, "trace" in arguments, _explained(arguments))
        paths = arguments["model"], arguments["output"]
        with (
            _reporting(arguments, _summary) as publish,
            optimizer.optimized(
                *paths, options, runtime, [trace], arguments.get("report", ())
            ) as result,
        ):
            publish(result.report)


def verify(arguments: Arguments) -> None:
    with Runtime() as runtime:
        runtime.start()
        import_leanly()
        from qpasses import verifier

        models = arguments["model"], arguments["candidate"]
        options = Options(**_keywords(arguments))
        with _reporting(arguments, _summary) as publish:
            publish(verifier.run(*models, options, runtime).report)


def inspect(arguments: Arguments) -> None:
    import_leanly()
    from qpasses import inspector
    from qpasses.report.inspection import render

    with _reporting(arguments, render) as publish:
        publish(inspector.inspect(arguments["model"], **_keywords(arguments)))


def rules(arguments: Arguments) -> None:
    import_leanly()
    from qpasses.report import catalogue

    library, name = _library(arguments), arguments.get("name")
    print(catalogue.explanation(library, name) if name else catalogue.listing(library))


COMMANDS: dict[str, Callable[[Arguments], None]] = {
    "optimize": optimize,
    "verify": verify,
    "inspect": inspect,
    "rules": rules,
}


def _keywords(arguments: Arguments) -> dict[str, Any]:
    pins = {name: dict(arguments[name]) for name in ("input_shapes", "dims") if name in arguments}
    return {
        one.name: arguments[one.name] for one in fields(Options) if one.name in arguments
    } | pins


def _library(arguments: Arguments) -> Library:
    from qpasses.rewrite.library import Library

    return Library.installed(arguments.get("rules", ()))


def _explained(arguments: Arguments) -> list[str]:
    if "why" not in arguments:
        return []
    library = _library(arguments)
    return [library.step(name).name for name in arguments["why"]]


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

    reports, output = arguments.get("report", []), arguments.get("output")
    config = arguments.get("config", DEFAULT_FILE)
    sources = [*arguments.get("inputs", ()), *arguments.get("rules", ()), config]
    if output and any(is_same_file(output, source) for source in sources):
        raise UsageError(f"{output} is a file that this run reads; name another OUT")
    if reports:
        models = [arguments[key] for key in ("model", "output", "candidate") if key in arguments]
        sources += [*models, *(data for model in models for data in data_files(Path(model)))]
    for path in reports:
        if any(is_same_file(path, source) for source in sources):
            raise UsageError(
                f"--report {path} would overwrite a model or another input; name another file"
            )


def _summary(report: Report) -> str:
    from qpasses.report.terminal import render

    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return render(report, color=sys.stdout.isatty() and not is_plain)
