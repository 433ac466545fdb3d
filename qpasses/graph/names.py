"""Names that nothing in the model has ever had."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable


class Names:
    """Never hands a name out twice, so a value that keeps its name keeps its meaning."""

    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken = set(taken)
        self._issued: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        while True:
            self._issued[stem] += 1
            name = f"{stem}_{self._issued[stem]}"
            if name not in self._taken:
                self._taken.add(name)
                return name
