"""How a rule declines."""

from typing import TypeVar

T = TypeVar("T")


class Refusal(Exception):
    """The rule does not apply here. The message says why."""


class NeedsOpset(Refusal):
    """The rule could apply from a later opset on."""

    def __init__(self, opset: int, feature: str) -> None:
        super().__init__(f"{feature} needs opset {opset}")
        self.opset = opset


def require(condition: object, reason: str) -> None:
    """Decline unless the condition holds. The reason states what is wrong when it does not."""
    if not condition:
        raise Refusal(reason)


def known(fact: T | None, reason: str) -> T:
    """Give the fact; decline if there is none."""
    if fact is None:
        raise Refusal(reason)
    return fact
