"""The flags. Each that is given lands in the `Options` field of the same name, if there is one."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import NoReturn

from qpasses import __version__
from qpasses.errors import UsageError
from qpasses.options import FLOAT8_SCALES, FLOAT8_TYPES, RUNTIMES


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def build_parser() -> Parser:
    parser = Parser(prog="qpasses", description="A validating optimizer for quantized ONNX models.")
    parser.add_argument("--version", action="version", version=f"qpasses {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, declare, purpose in [
        ("optimize", _optimize, "rewrite a model for a target, and validate the result"),
        ("verify", _verify, "check that two models compute the same thing"),
        ("inspect", _inspect, "show how a model is quantized and what a target objects to"),
        ("rules", _rules, "list the rules, or explain one"),
    ]:
        declare(
            commands.add_parser(
                name, help=purpose, description=purpose, argument_default=argparse.SUPPRESS
            )
        )
    return parser


def _optimize(command: Parser) -> None:
    command.add_argument("model", metavar="IN", type=Path, help="the model to read")
    command.add_argument("output", metavar="OUT", help="where to write; may be IN")
    _target(command)
    _inputs(command)
    _report(command)
    flag = command.add_argument
    flag("--config", metavar="FILE", type=Path, help="read [tool.qpasses] (default pyproject.toml)")
    flag(
        "--external-data",
        action=argparse.BooleanOptionalAction,
        help="write the weights to OUT.data (default: as IN has them)",
    )
    flag("--no-verify", dest="verify", action="store_false", help="skip validation")
    flag("--benchmark", action="store_true", help="time IN and OUT on onnxruntime")

    _pins(command)
    flag("--outputs", metavar="NAME,...", type=_names, action="extend", help="cut down to these")
    flag("--freeze-initializers", action="store_true", help="make inputs with a default constant")
    flag("--opset", metavar="N", type=int, help="raise the opset to N")

    _rule_files(command)

    flag = command.add_argument_group("which rules run").add_argument
    flag("--only", metavar="RULE,...", type=_names, action="extend", help="run these alone")
    flag("--disable", metavar="RULE,...", type=_names, action="extend", help="leave these out")
    flag("--keep", metavar="NODE,...", type=_names, action="extend", help="leave these nodes be")
    flag("--exact", action="store_true", help="run only rules that keep every bit")
    flag("--trace", action="store_true", help="print each rewrite")
    flag("--why", metavar="RULE,...", type=_names, action="extend", help="print why these decline")

    flag = command.add_argument_group("changing the quantization").add_argument
    flag("--qlinear", action="store_true", help="for standard: QLinearConv and QLinearMatMul")
    flag("--float8", choices=FLOAT8_TYPES, help="float8 matmuls; lossy")
    flag("--float8-scale", choices=FLOAT8_SCALES, help="largest magnitude (default) or RMS")
    flag("--min-snr", metavar="DB", type=float, help="exit 1 if an output has more error than this")


def _verify(command: Parser) -> None:
    command.add_argument("model", metavar="ORIGINAL", type=Path, help="the model to trust")
    command.add_argument("candidate", metavar="CANDIDATE", type=Path, help="the model to check")
    command.add_argument(
        "--runtime", metavar="NAME", help=f"where to run CANDIDATE: {', '.join(RUNTIMES)}"
    )
    _inputs(command)
    _report(command)
    _pins(command)


def _inspect(command: Parser) -> None:
    command.add_argument("model", metavar="MODEL", type=Path, help="the model to read")
    _target(command)
    _report(command)
    _rule_files(command)


def _rules(command: Parser) -> None:
    command.add_argument("name", metavar="NAME", nargs="?", help="the rule to explain")
    _rule_files(command)


def _target(command: Parser) -> None:
    command.add_argument(
        "--target",
        metavar="NAME",
        help="generic, onnxruntime, standard, qdq, arithmetic, integer, openvino, tract, opencv, "
        "tensorrt, migraphx or one of your own",
    )


def _inputs(command: Parser) -> None:
    command.add_argument(
        "--inputs", metavar="FILE.npz", action="append", help="a sample to validate on; repeatable"
    )


def _report(command: Parser) -> None:
    flag = command.add_argument
    flag("--report", metavar="FILE", type=Path, action="append", help="write JSON, or .html")
    flag("--quiet", action="store_true", help="print nothing but errors")


def _pins(command: Parser) -> None:
    flag = command.add_argument
    flag(
        "--input-shape",
        dest="input_shapes",
        metavar="NAME=1,3,224,224",
        type=input_shape,
        action="append",
        help="pin an input's shape; repeatable",
    )
    flag("--dim", dest="dims", metavar="NAME=N", type=dim, action="append", help="pin a dimension")


def _rule_files(command: Parser) -> None:
    command.add_argument(
        "--rules", metavar="FILE.py", action="append", help="add the rules that this file defines"
    )


def _names(text: str) -> list[str]:
    return [name for name in text.split(",") if name]


# argparse quotes these two functions' names in its errors.
def input_shape(text: str) -> tuple[str, list[int]]:
    name, sizes = text.rsplit("=", 1)
    return name, [int(size) for size in _names(sizes)]


def dim(text: str) -> tuple[str, int]:
    name, size = text.rsplit("=", 1)
    return name, int(size)
