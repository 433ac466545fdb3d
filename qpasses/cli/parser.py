"""The command line, built from the declarations of the options."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from qpasses import __version__
from qpasses.base.errors import UsageError
from qpasses.base.options import DEFAULTS, OPTIONS, Option

_IN_AND_OUT = [
    ("model", "IN", "the model to read, or a folder of them"),
    ("output", "OUT", "where to write; may be IN"),
]
_CANDIDATE = ("candidate", "CANDIDATE", "the model to check")
_COMMANDS = {
    "record": (
        "run a Python program, and keep samples of what it feeds to onnxruntime",
        [("samples", "SAMPLES", "the folder to keep them in; a recording there is added to")],
    ),
    "optimize": ("rewrite a model for a target, and validate the result", _IN_AND_OUT),
    "quantize": ("make the fastest model within an error budget", _IN_AND_OUT),
    "verify": (
        "check that two models compute the same thing",
        [("model", "ORIGINAL", "the model to trust"), _CANDIDATE],
    ),
    "compare": (
        "measure how far one model is from another, and blame the layers",
        [("model", "REFERENCE", "the model to trust, or a folder of them"), _CANDIDATE],
    ),
    "inspect": (
        "show how a model is quantized and what a target objects to",
        [("model", "MODEL", "the model to read")],
    ),
    "rules": ("list the rules, or explain one", []),
}
WRITING = ("optimize", "quantize")
"""The commands that run rules and write a model."""
_EVERYDAY = frozenset({
    "target", "inputs", "test_inputs", "min_snr", "max_kl", "evaluate", "max_drop", "cpu",
    "threads", "benchmark", "runtime", "weights", "skip_padding",
})  # fmt: skip
"""The options that `--help` lists first."""
_IMPLIED = {
    ("quantize", "min_snr"): "20, unless the model gives a language model's logits",
    ("quantize", "max_kl"): "0.05; for an encoder-decoder's folder 0.0005 to 0.005",
    ("quantize", "test_inputs"): "the last quarter of --inputs, or half for small outputs",
    ("optimize", "cpu"): "both kinds of x86",
    ("quantize", "cpu"): "both kinds of x86",
}
"""What a command does without an option that has no default of its own."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")

    def arguments(self, words: list[str]) -> dict[str, Any]:
        """Parse the words. If there are too many, `--inputs` takes all the paths that follow it."""
        if (
            words[:1] == ["record"] and "--" in words[:-1]
        ):  # argparse would drop the program's `--`.
            cut = words.index("--")
            return vars(self.parse_args([*words[:cut], "COMMAND"])) | {"program": words[cut + 1 :]}
        if self.parse_known_args(words)[1]:
            spread, flag = [], ""
            for last, word in pairwise(["", *words]):
                flag = word if word.startswith("-") else flag
                spread += (
                    [flag, word] if flag.endswith("inputs") and flag not in (last, word) else [word]
                )
            words = spread
        return vars(self.parse_args(words))


def build_parser(rule_options: Iterable[Option] = ()) -> Parser:
    parser = Parser(prog="qpasses", description="A validating optimizer for quantized ONNX models.")
    parser.add_argument("--version", action="version", version=f"qpasses {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (purpose, positionals) in _COMMANDS.items():
        command = commands.add_parser(
            name, help=purpose, description=purpose, argument_default=argparse.SUPPRESS
        )
        for key, metavar, meaning in positionals:
            command.add_argument(key, metavar=metavar, help=meaning)
        rare = command if name == "rules" else command.add_argument_group("rarely needed")
        for option in (*OPTIONS.values(), *rule_options):
            if name in option.commands:
                group = command if option.name in _EVERYDAY else rare
                group.add_argument(flag_of(option), **_keywords(option), help=_help(option, name))
        _add_terminal_flags(command, rare, name)
    return parser


def flag_of(option: Option) -> str:
    return option.flag or f"--{option.name.replace('_', '-')}"


def _help(option: Option, command: str) -> str:
    default = DEFAULTS.get(command, {}).get(option.name, option.default)
    default = _IMPLIED.get((command, option.name), default)
    is_shown = type(default) in (str, int, float) and "default" not in option.help
    return f"{option.help} (default: {default})" if is_shown else option.help


def _keywords(option: Option) -> dict[str, Any]:
    keywords: dict[str, Any] = {"dest": option.name}
    if option.name == "external_data":
        return keywords | {"action": argparse.BooleanOptionalAction}
    if not option.metavar and not option.choices:
        return keywords | {"action": "store_false" if option.default else "store_true"}
    keywords |= {"type": option.parse, "metavar": option.metavar, "choices": option.choices}
    return keywords | ({"action": _Gather} if option.default in ((), {}) else {})


class _Gather(argparse.Action):
    """Joins the lists, or the dicts, of a repeated flag."""

    def __call__(self, _: Any, namespace: argparse.Namespace, more: Any, *__: Any) -> None:
        so_far = getattr(namespace, self.dest, type(more)())
        setattr(namespace, self.dest, so_far | more if isinstance(more, dict) else so_far + more)


def _add_terminal_flags(command: Parser, rare: argparse._ActionsContainer, name: str) -> None:
    """Add the flags that have no Python keyword."""
    flag = command.add_argument
    if name == "rules":
        flag("name", metavar="NAME", nargs="?", help="the rule to explain")
        return
    if name == "record":
        command.usage = "%(prog)s [--quiet] SAMPLES -- COMMAND..."
        flag("program", metavar="COMMAND", nargs="+", help="such as: python app.py")
        flag("--quiet", action="store_true", help="print nothing but what the program does")
        return
    flag("--report", metavar="FILE", type=Path, action="append", help="write JSON, or .html")
    flag("--quiet", action="store_true", help="print nothing but errors")
    flag = rare.add_argument
    if name == "optimize":
        flag("--config", metavar="FILE", type=Path, help="read [tool.qpasses] from this file")
    if name in WRITING:
        names = OPTIONS["only"].parse
        flag("--trace", action="store_true", help="print each rewrite")
        flag(
            "--why", metavar="RULE,...", type=names, action=_Gather, help="print why these decline"
        )
