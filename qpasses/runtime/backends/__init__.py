"""The runtimes that can run a model. Each is a file of its name that defines `BACKEND`."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from qpasses.base.text import spelled_right
from qpasses.runtime.messages import Load, Sample

Runner: TypeAlias = Callable[[Sample], dict[str, Any]]
"""From a loaded model's inputs to its outputs, by name."""


@dataclass(frozen=True)
class Backend:
    name: str
    load: Callable[[Load], Runner]
    """Runs in the child, which alone imports the runtime."""
    module: str
    package: str
    """What to install, to get the module."""
    half_precision: Collection[str] = ()
    """Operators that it computes only as precisely as float16."""
    has_lossy_defaults: bool = False
    """As deployed it gives up precision that it keeps in the reference mode."""
    is_gpu: bool = False
    """It may leave nodes to the CPU, and without a device it runs a thousand times slower."""
    advice: str = ""
    """What to do if it does not start."""


def backend_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def backend_named(name: str) -> Backend:
    module = import_module(f"{__name__}.{spelled_right('runtime', name, backend_names())}")
    backend: Backend = module.BACKEND
    return backend


class ModelFile(NamedTuple):
    path: Path
    inputs: list[str]
    outputs: list[str]


@contextmanager
def as_file(load: Load) -> Iterator[ModelFile]:
    """Write the model for a runtime that loads files. Each node is named after its result."""
    import onnx

    from qpasses.model.staging import Staging
    from qpasses.model.stored import StoredModel

    proto, staging = onnx.load_from_string(load.model), Staging(None)
    defaults = {tensor.name for tensor in proto.graph.initializer}
    inputs = [value.name for value in proto.graph.input if value.name not in defaults]
    for node in proto.graph.node:
        # tract tells the kind of a random node by this ending, so the file's must be kept.
        node.name = next(filter(None, node.output), "") + "Like" * node.name.endswith("Like")
    try:
        staging.write(StoredModel(proto, Path(load.folder), len(load.model), "the model"))
        yield ModelFile(staging.path, inputs, [value.name for value in proto.graph.output])
    finally:
        staging.discard()
