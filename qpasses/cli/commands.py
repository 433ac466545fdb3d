"""What each command does with its arguments. Each imports what it needs when it runs."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeAlias

from qpasses import progress
from qpasses.cli.deferred import import_leanly
from qpasses.errors import QpassesError
from qpasses.options import Options
from qpasses.report import files
from qpasses.runtime.client import Runtime

if TYPE_CHECKING:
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
        _reporting(
            arguments, lambda: optimizer.run(*paths, options, runtime, [trace]).report, _summary
        )


def verify(arguments: Arguments) -> None:
    with Runtime() as runtime:
        runtime.start()
        import_leanly()
        from qpasses import verifier

        models = arguments["model"], arguments["candidate"]
        options = Options(**_keywords(arguments))
        _reporting(arguments, lambda: verifier.run(*models, options, runtime).report, _summary)


def inspect(arguments: Arguments) -> None:
    import_leanly()
    from qpasses import inspector
    from qpasses.report.inspection import render

    _reporting(
        arguments, lambda: inspector.inspect(arguments["model"], **_keywords(arguments)), render
    )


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


def _reporting(
    arguments: Arguments, job: Callable[[], dict[str, Any]], render: Callable[[dict[str, Any]], str]
) -> None:
    """Run the job, then print and write its report, whether it succeeds or fails."""
    paths = arguments.get("report", ())
    models = [arguments[key] for key in ("model", "output", "candidate") if key in arguments]
    for path in paths:
        files.check_writable(path, models)

    def publish(report: dict[str, Any]) -> None:
        for path in paths:
            files.write(path, report)
        if "quiet" not in arguments and (text := render(report)):
            print(text)

    is_silent = arguments.keys() & {"quiet", "trace", "why"}  # A trace shares the stream.
    try:
        with nullcontext() if is_silent else progress.shown_on(sys.stderr):
            report = job()
    except QpassesError as error:
        if error.report is not None:
            publish(error.report | {"error": str(error)})
        raise
    publish(report)


def _summary(report: dict[str, Any]) -> str:
    from qpasses.report.terminal import render

    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return render(report, color=sys.stdout.isatty() and not is_plain)
