"""Import quickly: with the collector paused, and with what is seldom used left for later."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import LazyLoader

_SELDOM_USED = frozenset({
    "sympy", "onnx.reference.ops", "onnx_ir._symbolic_shapes", "onnxscript.nn",
    "onnxscript.version_converter",
})  # fmt: skip
"""onnx-ir and onnxscript import these at once, which takes as long as all the rest together."""


class _LazyFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _SELDOM_USED else None
        if spec and spec.loader:
            spec.loader = LazyLoader(spec.loader)
        return spec


@contextmanager
def importing() -> Iterator[None]:
    """Speed up the imports in the block. The collector would take a sixth of their time."""
    was_on, modules, finder = gc.isenabled(), len(sys.modules), _LazyFinder()
    gc.disable()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        if len(sys.modules) > modules and not gc.get_freeze_count():
            gc.freeze()  # With the next line, this moves what they made to the oldest generation.
            gc.unfreeze()
        if was_on:
            gc.enable()
