"""Wording that messages share."""

from collections.abc import Collection
from difflib import get_close_matches

from qpasses.base.errors import UsageError

_MAX_LISTED = 30


def spelled_right(kind: str, name: str, choices: Collection[str]) -> str:
    """Give the name if it is one of the choices; else raise UsageError with the nearest."""
    if name in choices:
        return name
    problem = f"there is no {kind} named {name!r}"
    if nearest := get_close_matches(name, choices, n=1):
        raise UsageError(f"{problem}; did you mean {nearest[0]}?")
    if 0 < len(choices) <= _MAX_LISTED:
        raise UsageError(f"{problem}; choose from {', '.join(choices)}")
    raise UsageError(problem)


def printable(text: object) -> str:
    """Spell out line breaks, escape codes and other control characters, so names stay text."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in str(text)
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
