"""Parse, run, print, exit."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from dataclasses import fields

from qpasses.cli.parser import build_parser
from qpasses.errors import QpassesError
from qpasses.options import Options
from qpasses.runtime.client import Runtime


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    from qpasses import optimizer
    from qpasses.report.terminal import render

    given = vars(arguments)
    options = Options(**{one.name: given[one.name] for one in fields(Options) if one.name in given})
    try:
        with Runtime() as runtime:
            report = optimizer.run(arguments.model, arguments.output, options, runtime).report
    except QpassesError as error:
        print(f"qpasses: {error}", file=sys.stderr)
        return error.exit_code
    if arguments.report:
        arguments.report.write_text(json.dumps(report, indent=2), encoding="utf-8")
    if not arguments.quiet:
        print(render(report))
    return 0


def run() -> None:
    sys.exit(main())
