"""Options of `optimize` from `[tool.qpasses]`. Each key is a flag, and is parsed as one."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qpasses.base.errors import UsageError
from qpasses.cli.parser import Parser

DEFAULT_FILE = Path("pyproject.toml")
_PATH_KEYS = ("inputs", "report", "rules")


@dataclass(frozen=True)
class Config:
    path: Path
    flags: list[str]
    """The file's keys, as a command line would give them."""
    rule_files: list[str]
    """Those of the command line, or else of the file."""

    @classmethod
    def of(cls, words: list[str]) -> Config:
        """Read the file that the command line names, else the working folder's pyproject.toml."""
        early = Parser(prog=f"qpasses {words[0]}", add_help=False)
        early.add_argument("--config", type=Path)
        early.add_argument("--rules", action="append")
        given, _ = early.parse_known_args(words)
        flags = _read(given.config) if words[0] == "optimize" else []
        rule_files = given.rules or early.parse_known_args(flags)[0].rules or []
        return cls(given.config or DEFAULT_FILE, flags, rule_files)

    def arguments(self, parser: Parser) -> dict[str, Any]:
        try:
            return vars(parser.parse_args(["optimize", "IN", "OUT", *self.flags]))
        except UsageError as error:
            raise UsageError(f"{self.path}: [tool.qpasses]: {error}") from error


def _read(named: Path | None) -> list[str]:
    path = named or DEFAULT_FILE
    if not named and not path.is_file():
        return []
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {}).get("qpasses")
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: {error}") from error
    if not isinstance(table, dict):
        if named:
            raise UsageError(f"{path} has no [tool.qpasses] table")
        return []
    if "rules" in table and not named:
        raise UsageError(f"{path}: `rules` runs Python code; pass --config {path} to allow it")
    return [flag for key, value in table.items() for flag in _flags(key, value, path.parent)]


def _flags(key: str, value: object, folder: Path) -> Iterator[str]:
    flag = f"--{key.replace('_', '-')}"
    match value:
        case bool() if key == "verify":
            yield from () if value else ["--no-verify"]
        case False if flag == "--external-data":
            yield "--no-external-data"
        case bool():
            yield from [flag] if value else ()
        case list():
            yield from (word for item in value for word in _flags(key, item, folder))
        case dict():
            for name, sizes in value.items():
                listed = sizes if isinstance(sizes, list) else [sizes]
                yield f"{flag}={name}={','.join(map(str, listed))}"
        case _:
            yield f"{flag}={folder / str(value) if key in _PATH_KEYS else value}"
