"""What a description of an operator holds, and the table of descriptions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, IntEnum, auto
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias

import onnx_ir as ir

from qpasses.base.errors import RuleError

MICROSOFT = "com.microsoft"

Shape: TypeAlias = Sequence[Any]
"""Each size is a number, a symbolic size that takes `+`, `-` and `*`, or None if unknown."""


class Trait(Flag):
    NONE = 0
    MOVES_DATA = auto()
    """Each element of the result is an element of its data inputs, or padding."""
    MATMUL = auto()
    CONVOLUTION = auto()
    INTEGER = auto()
    """It multiplies codes by codes."""
    QUANTIZES_INPUT = auto()
    """It rounds its float input to codes inside, where nothing can see them."""
    WRITES_CODES = auto()
    DISCONTINUOUS = auto()
    """Not a quantizer, yet the last bit of an input can change the result by far more."""
    RANDOM = auto()


class Role(IntEnum):
    """What an input is for. Of two roles of one value, the later decides what it may hold."""

    DATA = 0
    FACTOR = auto()
    CODES = auto()
    QUANTIZED = auto()
    """Floats on their way into a quantizer."""
    POSITIVE = auto()
    COUNT = auto()
    MASK = auto()
    LENGTH = auto()
    LAST_POSITION = auto()
    INDEX = auto()


class QuantizedInput(NamedTuple):
    """The positions of a tensor of codes and of its parameters."""

    codes: int
    scale: int | None
    zero_point: int | None


class Fact(NamedTuple):
    """What inference says of one output."""

    type: ir.DataType | ir.TypeProtocol | None
    """The element type of a tensor, or the whole type of anything else."""
    dims: Shape | None = None
    contents: tuple[Any, ...] | None = None
    """The elements of a small integer tensor."""


class InferenceContext(Protocol):
    """One node, as the `infer` of its operator sees it. An input is given by name or position."""

    def __getitem__(self, attribute: str) -> Any:
        """Give an attribute, or its default."""

    def __len__(self) -> int:
        """Count the inputs."""

    def has(self, name: str | int) -> bool: ...

    def dtype(self, name: str | int) -> ir.DataType | None: ...

    def dims(self, name: str | int, rank: int | None = None) -> Any:
        """Give a `Shape`. If the rank is unknown: `rank` unknown sizes, or else None."""

    def broadcast(self, *shapes: Shape | None) -> Shape | None: ...

    def matmul(self, left: Shape | None, right: Shape | None) -> Shape | None: ...

    def windows(self, image: Shape, kernel: Shape) -> Shape:
        """Count the places of a window on each axis, under the node's pads and strides."""

    def quotient(self, size: Any, divisor: int) -> Any:
        """Divide a size; None unless the divisor certainly goes into it."""


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    """With its domain, such as `com.microsoft.QGemm`."""
    inputs: str = ""
    """Names, between spaces. `?` after one makes it optional, and `*` lets it repeat."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Each one's default, or None. A required one has its type instead: `int` or `list`."""
    quantized: Sequence[str] = ()
    """For each quantized input: the names of its codes, scale and zero point; `_` for none."""
    result: str = ""
    """The names of the scale and zero point of a quantized result."""
    weight: str = ""
    bias: str = ""
    roles: Mapping[str | int, Role] = field(default_factory=dict)
    tables: Mapping[str | int, str | int] = field(default_factory=dict)
    """For each input of indices, the input whose rows it picks."""
    traits: Trait = Trait.NONE
    infer: Callable[[InferenceContext], Fact | list[Fact]] | None = None
    reference: Callable[..., Any] | None = None
    """Computes it in numpy, from inputs by position and attributes by name. With this, validation
    can check the lowering of an operator that onnxruntime lacks."""

    @cached_property
    def input_names(self) -> list[str]:
        return [name.rstrip("?*") for name in self.inputs.split()]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {k: None if isinstance(v, type) else v for k, v in self.attributes.items()}

    @cached_property
    def quantized_inputs(self) -> list[QuantizedInput]:
        triples = (names.split() for names in self.quantized)
        return [
            QuantizedInput(self.position(codes), self.find(scale), self.find(zero_point))
            for codes, scale, zero_point in triples
        ]

    @cached_property
    def result_parameters(self) -> list[int]:
        return [self.position(name) for name in self.result.split()]

    @cached_property
    def scale_positions(self) -> list[int]:
        scales = (codes.scale for codes in self.quantized_inputs)
        return [position for position in scales if position is not None] + self.result_parameters[
            :1
        ]

    @cached_property
    def table_positions(self) -> dict[int, int]:
        return {self.position(index): self.position(rows) for index, rows in self.tables.items()}

    @cached_property
    def role_positions(self) -> dict[int, Role]:
        return {
            **dict.fromkeys(self.scale_positions, Role.POSITIVE),
            **dict.fromkeys((codes.codes for codes in self.quantized_inputs), Role.CODES),
            **dict.fromkeys(self.table_positions, Role.INDEX),
            **{self.position(name): role for name, role in self.roles.items()},
        }

    def position(self, name: str | int) -> int:
        return name if isinstance(name, int) else self.input_names.index(name)

    def find(self, name: str) -> int | None:
        """Give the position of an input; None for a name that it lacks."""
        return self.input_names.index(name) if name in self.input_names else None

    def has(self, traits: Trait) -> bool:
        """Tell whether it has any of these traits."""
        return bool(self.traits._value_ & traits._value_)


_OPERATORS: dict[tuple[str, str], Operator] = {}
_UNDESCRIBED = Operator("")


def define_operator(name: str, inputs: str = "", **description: Any) -> Operator:
    """Describe an operator, for the rest of this process. The keywords are those of `Operator`."""
    operator = Operator(name, inputs, **description)
    domain, _, op_type = name.rpartition(".")
    if domain in ("", MICROSOFT) and (domain, op_type) in _OPERATORS:
        raise RuleError(f"operator {name} is described already")
    mentioned = [
        *" ".join([*operator.quantized, operator.result, operator.weight, operator.bias]).split(),
        *operator.roles,
        *operator.tables,
        *operator.tables.values(),
    ]
    for mention in mentioned:
        if isinstance(mention, str) and mention not in ("_", *operator.input_names):
            raise RuleError(f"operator {name} has no input named {mention!r}")
    _OPERATORS[domain, op_type] = operator
    return operator


def lookup(domain: str, op_type: str) -> Operator:
    """Give an operator's description, or a blank one."""
    return _OPERATORS.get((domain, op_type), _UNDESCRIBED)


def operators(traits: Trait | None = None) -> list[Operator]:
    """List the described operators, or those with any of these traits."""
    return [
        described for described in _OPERATORS.values() if traits is None or described.has(traits)
    ]
