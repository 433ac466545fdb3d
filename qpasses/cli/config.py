"""Options of `optimize` from `[tool.qpasses]`. Each key is a flag, and is parsed as one."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qpasses.cli.parser import Parser
from qpasses.errors import UsageError

DEFAULT_FILE = Path("pyproject.toml")
_PATH_KEYS = ("inputs", "report", "rules")


def configured(parser: Parser, named: Path | None) -> dict[str, Any]:
    """The parsed options of the named file, else of the working folder's pyproject.toml."""
    path = named or DEFAULT_FILE
    if not named and not path.is_file():
        return {}
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {}).get("qpasses")
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: {error}") from error
    if not isinstance(table, dict):
        if named:
            raise UsageError(f"{path} has no [tool.qpasses] table")
        return {}
    if "rules" in table and not named:
        raise UsageError(f"{path}: `rules` runs Python code; pass --config {path} to allow it")
    flags = [flag for key, value in table.items() for flag in _flags(key, value, path.parent)]
    try:
        return vars(parser.parse_args(["optimize", "IN", "OUT", *flags]))
    except UsageError as error:
        raise UsageError(f"{path}: [tool.qpasses]: {error}") from error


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
            yield from (one for item in value for one in _flags(key, item, folder))
        case dict():
            for name, sizes in value.items():
                listed = sizes if isinstance(sizes, list) else [sizes]
                yield f"{flag}={name}={','.join(map(str, listed))}"
        case _:
            yield f"{flag}={folder / str(value) if key in _PATH_KEYS else value}"
