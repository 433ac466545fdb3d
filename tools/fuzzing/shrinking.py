"""Cut a failing example down while it goes on failing."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tools.fuzzing.draft import names_read
from tools.fuzzing.generator import Example


def shrink(example: Example, fails: Callable[[Example], bool]) -> Example:
    while True:
        for candidate in _variations(example):
            if _size(candidate) < _size(example) and candidate.is_valid() and fails(candidate):
                example = candidate
                break
        else:
            return example


def _size(example: Example) -> int:
    return len(example.nodes) + len(example.outputs)


def _variations(example: Example) -> Iterator[Example]:
    """End at one value, drop an output, or start from a value: the boldest cuts first."""
    lean, tensors = replace(example, keeps_dead_code=False), example.draft.tensors
    computed = [tensors[name] for node in lean.nodes for name in node.output if name]
    for value in computed:
        yield _without_unread_inputs(replace(lean, outputs=[value]))
    for value in example.outputs:
        others = [one for one in example.outputs if one is not value]
        yield _without_unread_inputs(replace(lean, outputs=others))
    for value in reversed(computed):
        yield _without_unread_inputs(replace(lean, inputs=[*example.inputs, value]))
    yield _without_unread_inputs(lean)


def _without_unread_inputs(example: Example) -> Example:
    read = {name for node in example.nodes for name in names_read(node)}
    return replace(example, inputs=[one for one in example.inputs if one.name in read])
