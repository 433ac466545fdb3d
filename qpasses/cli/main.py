"""Parse, run, exit."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from qpasses.base.errors import QpassesError
from qpasses.base.text import printable
from qpasses.cli.parser import WRITING, build_parser
from qpasses.cli.process import run_to_exit


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        # The imports come late, so that --help and --version answer at once.
        if words[:1] and words[0] in WRITING:
            from qpasses.cli.commands import write_model

            write_model(words)
        else:
            arguments = build_parser().arguments(words)
            if arguments["command"] == "record":
                from qpasses.cli.commands import record

                return record(arguments)
            from qpasses.cli.commands import READING

            READING[arguments["command"]](arguments)
    except QpassesError as error:
        print(f"qpasses: {printable(error)}", file=sys.stderr)
        return error.exit_code
    return 0


def run() -> None:
    run_to_exit(main)
