"""Every way a run can fail, with its exit code."""

from typing import Any, ClassVar


class QpassesError(Exception):
    """A failure whose message gives the file or node, the cause and what to do."""

    exit_code: ClassVar[int]
    report: dict[str, Any] | None = None
    """The report of the run, if it got far enough to have one."""


class MismatchError(QpassesError):
    """The two models compute different things."""

    exit_code = 1


class UsageError(QpassesError):
    """The options or sample inputs do not fit the model."""

    exit_code = 2


class RuleError(UsageError):
    """A rule is malformed, crashed, or keeps undoing another."""


class InvalidModelError(QpassesError):
    """The input is missing, unreadable or not a valid model."""

    exit_code = 3


class IllegalNodesError(QpassesError):
    """Nodes remain that the target cannot run."""

    exit_code = 4


class UnverifiedError(QpassesError):
    """The result could not be validated."""

    exit_code = 5


class OutputError(QpassesError):
    """The output cannot be written."""

    exit_code = 6
