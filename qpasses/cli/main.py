"""Parse, run, exit."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from qpasses.cli.parser import build_parser
from qpasses.cli.process import run_to_exit
from qpasses.errors import QpassesError
from qpasses.plain import printable


def main(argv: Sequence[str] | None = None) -> int:
    try:
        parser = build_parser()
        arguments = vars(parser.parse_args(argv))
        # Imported after parsing, so that --help and --version answer at once.
        from qpasses.cli.commands import COMMANDS
        from qpasses.cli.config import configured

        if arguments["command"] == "optimize":
            arguments = configured(parser, arguments.get("config")) | arguments
        COMMANDS[arguments["command"]](arguments)
    except QpassesError as error:
        print(f"qpasses: {printable(error)}", file=sys.stderr)
        return error.exit_code
    return 0


def run() -> None:
    run_to_exit(main)
