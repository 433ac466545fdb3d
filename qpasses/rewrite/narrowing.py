"""Narrow what a model computes, where that takes the analyses of a rules package.

As after `specialize`, the result is the model that a run then optimizes, and validates against.
"""

from __future__ import annotations

from dataclasses import replace

from qpasses.base.options import Options
from qpasses.model.normalize import to_ir
from qpasses.model.stored import StoredModel, read
from qpasses.rewrite.library import Library
from qpasses.rewrite.manager import rewrite
from qpasses.rewrite.target import Narrowing, Target
from qpasses.runtime.client import Runtime


def narrowed_by_rules(stored: StoredModel, options: Options, library: Library) -> StoredModel:
    """Apply each narrowing that the options ask for."""
    if options.skip_padding:
        library.load_deferred()
    for narrowing in library.exported(Narrowing):
        step = narrowing.step
        if step.when and step.when(options):
            model, target = to_ir(stored), Target(step.name, "", [narrowing.preparation, [step]])
            with Runtime() as runtime:
                history, _ = rewrite(model, target, Options(verify=False), runtime)
            if history.applied[step.name]:
                new = read(model)
                owner = stored.owner, new.owner
                stored = replace(stored, proto=new.proto, folder=new.folder, owner=owner)
    return stored
