"""Values that wait on disk, so that memory does not grow with their number."""

import pickle
from typing import Any

from qpasses.model.scratch import Scratch


class Shelf:
    def __init__(self) -> None:
        self._scratch = Scratch()

    def __setitem__(self, key: int | tuple[int, int], values: dict[str, Any]) -> None:
        with (self._scratch.path / str(key)).open("wb") as file:
            pickle.dump(values, file, pickle.HIGHEST_PROTOCOL)

    def __getitem__(self, key: int | tuple[int, int]) -> dict[str, Any]:
        with (self._scratch.path / str(key)).open("rb") as file:
            values: dict[str, Any] = pickle.load(file)
        return values
