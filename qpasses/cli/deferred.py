"""Import onnx-ir and onnxscript's matcher without the parts that take most of the time.

onnx-ir imports sympy, and onnxscript its optimizer and every opset, though a run needs none of
them. Each has a stand-in during the import. The stand-ins then leave `sys.modules`, so a later
import is an ordinary one, and those still referred to pass each use on to the real module.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_AROUND_THE_MATCHER = (
    "onnxscript",
    "onnxscript._internal",
    "onnxscript.optimizer",
    "onnxscript.rewriter",
    "onnxscript.utils",
    "onnx_ir.passes.common",
)
_NAMED_AT_IMPORT = {"sympy": ("Max", "Min", "Mod", "floor", "sqrt")}
"""Functions that onnx-ir puts in a table as it loads."""


def import_leanly() -> None:
    with _standing_in(["sympy"]):
        import_module("onnx_ir")
    with _standing_in(_AROUND_THE_MATCHER):
        import_module("onnxscript.ir")
        import_module("onnxscript.rewriter.pattern")


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is not self:
            return getattr(import_module(self.__name__), name)
        if name in _NAMED_AT_IMPORT.get(self.__name__, ()):
            return lambda *arguments: getattr(self, name)(*arguments)
        raise AttributeError(name)


@contextmanager
def _standing_in(names: Sequence[str]) -> Iterator[None]:
    stand_ins = [_stand_in(name) for name in names if name not in sys.modules]
    try:
        yield
    finally:
        for stand_in in stand_ins:
            del sys.modules[stand_in.__name__]


def _stand_in(name: str) -> ModuleType:
    """A package whose `__init__` has not run, but whose modules can be imported."""
    spec = find_spec(name)
    assert spec is not None
    stand_in = sys.modules[name] = _StandIn(name)
    stand_in.__path__ = spec.submodule_search_locations or []
    return stand_in
