"""Arrays that wait on disk, so that memory does not grow with their number."""

import pickle
from typing import Generic, TypeVar

from qpasses.model.scratch import Scratch, needing

_Thing = TypeVar("_Thing")


class Shelved(Generic[_Thing]):
    """Keeps a thing in a temporary file, for as long as it lasts itself."""

    def __init__(self, thing: _Thing) -> None:
        with needing("more room"):
            self._scratch = Scratch()
            with (self._scratch.path / "shelved").open("wb") as file:
                pickle.dump(thing, file, pickle.HIGHEST_PROTOCOL)

    def fetch(self) -> _Thing:
        with (self._scratch.path / "shelved").open("rb") as file:
            thing: _Thing = pickle.load(file)
        return thing
