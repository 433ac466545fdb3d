"""The flags. Each that is given lands in the `Options` field of the same name."""

from __future__ import annotations

import argparse
from pathlib import Path

from qpasses import __version__


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qpasses", description="A validating optimizer for quantized ONNX models."
    )
    parser.add_argument("--version", action="version", version=f"qpasses {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    optimize = commands.add_parser(
        "optimize", help="rewrite a model and validate it", argument_default=argparse.SUPPRESS
    )
    flag = optimize.add_argument
    flag("model", metavar="IN", type=Path)
    flag("output", metavar="OUT", type=Path)
    flag("--target", metavar="NAME")
    flag("--inputs", metavar="FILE.npz", action="append")
    flag("--report", metavar="FILE", type=Path, default=None)
    flag("--only", metavar="RULE,...", type=_names, action="extend")
    flag("--disable", metavar="RULE,...", type=_names, action="extend")
    flag("--keep", metavar="NODE,...", type=_names, action="extend")
    flag("--exact", action="store_true")
    flag("--no-verify", dest="verify", action="store_false")
    flag("--quiet", action="store_true", default=False)
    return parser


def _names(text: str) -> list[str]:
    return text.split(",")
