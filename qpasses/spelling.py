"""Answer a typo with the nearest name."""

from collections.abc import Collection
from difflib import get_close_matches

from qpasses.errors import UsageError

_MAX_LISTED = 30


def spelled_right(kind: str, name: str, choices: Collection[str]) -> str:
    """The name, if it is one of the choices."""
    if name in choices:
        return name
    problem = f"there is no {kind} named {name!r}"
    if nearest := get_close_matches(name, choices, n=1):
        raise UsageError(f"{problem}; did you mean {nearest[0]}?")
    if 0 < len(choices) <= _MAX_LISTED:
        raise UsageError(f"{problem}; choose from {', '.join(choices)}")
    raise UsageError(problem)
