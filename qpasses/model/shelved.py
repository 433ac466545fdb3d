"""Arrays that wait on disk, so that memory does not grow with their number."""

import pickle
from typing import Generic, TypeVar

from qpasses.errors import OutputError
from qpasses.model.scratch import Scratch

_Thing = TypeVar("_Thing")


class Shelved(Generic[_Thing]):
    """Keeps a thing in a temporary file, for as long as it lasts itself."""

    def __init__(self, thing: _Thing) -> None:
        try:
            self._scratch = Scratch()
            with (self._scratch.path / "shelved").open("wb") as file:
                pickle.dump(thing, file, pickle.HIGHEST_PROTOCOL)
        except OSError as error:
            message = f"the temporary folder: {error.strerror}; set TMPDIR to one with more room"
            raise OutputError(message) from error

    def fetch(self) -> _Thing:
        with (self._scratch.path / "shelved").open("rb") as file:
            thing: _Thing = pickle.load(file)
        return thing
