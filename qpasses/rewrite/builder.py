"""The `b` of a rule: it records a replacement and leaves the graph alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from qpasses.base.arrays import Array
from qpasses.base.options import Options
from qpasses.graph.inference.engine import Inference
from qpasses.graph.names import Names
from qpasses.graph.operators import Signature, attribute, named_input, signature
from qpasses.graph.quantization import QuantParams
from qpasses.graph.structure import walk
from qpasses.rewrite.refusal import NeedsOpset, Refusal
from qpasses.validation.history import Packed, Statement


class View(Protocol):
    """`Const`, `Dequantized` and the like."""

    @property
    def value(self) -> ir.Value: ...


Operand: TypeAlias = ir.Value | View | Array | np.generic | float | Sequence[float] | None


class Builder:
    """`b.Mul(x, 2)` adds a standard node and gives its output, with type and shape inferred.

    A numpy operand becomes a constant of its own type. A Python number or list takes the type
    of the operand it must agree with, else int64 or float32. A keyword is an attribute or an
    input, whichever the model's opset makes it: `b.Unsqueeze(x, axes=[0])`.
    """

    def __init__(
        self, root: ir.Node, model: ir.Model, names: Names, inference: Inference,
        options: Options,
    ) -> None:  # fmt: skip
        self.root = root
        self.model = model
        self.options = options
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []
        self.other_replacements: dict[ir.Value, ir.Value] = {}
        self.notes: list[tuple[str, dict[str, Any]]] = []
        self.statements: dict[ir.Value, Statement] = {}
        self.packed: dict[str, Packed] = {}
        self.succeeds_root = True
        """The last node takes the root's name. Not so where a pass rewrites a whole region."""
        self._names, self._inference = names, inference

    @property
    def opset(self) -> int:
        """0 for a model that imports no standard operators yet."""
        return self.model.opset_imports.get("", 0)

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **keywords: self.op(op_type, *inputs, **keywords)

    def op(self, operator: str, /, *inputs: Operand, **keywords: Any) -> ir.Value:
        """Add a node by its full name, such as `com.microsoft.Gelu`."""
        return self.multi(operator, 1, *inputs, **keywords)[0]

    def multi(
        self, operator: str, outputs: int, /, *inputs: Operand, **keywords: Any
    ) -> Sequence[ir.Value]:
        """Add a node with several outputs."""
        domain, _, op_type = operator.rpartition(".")
        attributes = {name: given for name, given in keywords.items() if given is not None}
        operands = list(inputs)
        while operands and operands[-1] is None:
            operands.pop()
        formal = None if domain else self._standard_signature(op_type, operands, attributes)
        for position, name in enumerate(formal.inputs if formal else ()):
            if name in attributes:
                operands += [None] * (position + 1 - len(operands))
                operands[position] = attributes.pop(name)
        values = [
            self._value(given, position, operands, formal)
            for position, given in enumerate(operands)
        ]
        node = ir.Node(
            domain,
            op_type,
            values,
            [_attribute(name, given) for name, given in attributes.items()],
            outputs=[ir.Value(name=self._names.fresh(op_type.lower())) for _ in range(outputs)],
            version=self.model.opset_imports.get(domain, 1),
        )
        return self.adopt(node).outputs

    def adopt(self, node: ir.Node) -> ir.Node:
        """Add a node made elsewhere. Its outputs need names from `fresh_name`."""
        node.name = self._names.fresh(node.op_type)
        self.nodes.append(node)
        for inner in walk([node]):
            self._inference.infer(inner)
        return node

    def subgraph(
        self, build: Callable[..., Sequence[ir.Value]], *examples: ir.Value, closed: bool = False
    ) -> ir.Graph:
        """Make a body of the nodes that `build` adds on inputs like these.

        A `closed` body also holds the constants that `build` adds, so nothing else may read them.
        """
        inputs = [
            ir.Value(name=self.fresh_name("input"), type=example.type, shape=example.shape)
            for example in examples
        ]
        first, first_constant = len(self.nodes), len(self.constants)
        outputs = build(*inputs)
        self.nodes, inner = self.nodes[:first], self.nodes[first:]
        body = ir.Graph(inputs, outputs, nodes=inner, name=self.fresh_name("body"))
        while closed and len(self.constants) > first_constant:
            body.register_initializer(self.constants.pop())
        return body

    def fresh_name(self, stem: str) -> str:
        return self._names.fresh(stem)

    def like(self, node: ir.Node, *inputs: Operand, **changes: Any) -> ir.Value:
        """Add the same operator on other inputs. A change to None drops an attribute."""
        operator = f"{node.domain}.{node.op_type}"
        return self.multi(operator, len(node.outputs), *inputs, **{**node.attributes, **changes})[0]

    def like_root(self, *inputs: Operand, **changes: Any) -> ir.Value:
        return self.like(self.root, *inputs, **changes)

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
        """Add a constant, from anything numpy takes or from an IR tensor."""
        if not hasattr(data, "metadata_props"):  # isinstance with a protocol takes 80 µs.
            data = ir.Tensor(np.asarray(data, dtype.numpy() if dtype else None, order="C"))
        value = ir.Value(name=self._names.fresh("const"), const_value=data)
        value.type, value.shape = ir.TensorType(data.dtype), data.shape
        self.constants.append(value)
        return value

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Give the value in this type; no node if it has the type already."""
        return value if value.dtype == dtype else self.Cast(value, to=dtype)

    def quantize(self, x: Operand, params: QuantParams) -> ir.Value:
        return self.QuantizeLinear(x, params.scale, params.zero_point, **params.attributes)

    def dequantize(self, codes: Operand, params: QuantParams) -> ir.Value:
        return self.DequantizeLinear(codes, params.scale, params.zero_point, **params.attributes)

    def ignore(self, *names: str) -> None:
        """Declare that these attributes or inputs of the root make no difference to the result."""
        for name in names:  # The engine takes a look at one as the rule's word for it.
            attribute(self.root, name)
            named_input(self.root, name)

    def require_opset(self, opset: int, feature: str) -> None:
        """Decline below this opset. For a lowering, the model is upgraded instead."""
        if self.opset < opset:
            raise NeedsOpset(opset, feature)

    def also_replace(self, old: ir.Value, new: ir.Value) -> None:
        """Replace a value that is not an output of the root, in the same rewrite.

        A rule that leaves the root without readers in this way returns `[]`.
        """
        self.other_replacements[old] = new

    def note(self, section: str, **entry: Any) -> None:
        """Add an entry to a section of the report."""
        self.notes.append((section, entry))

    def state(
        self, compute: Callable[..., Array], *operands: ir.Value, output: int | ir.Value = 0
    ) -> None:
        """Give validation the numpy definition of a lossy rewrite's result, or of another value."""
        old = self.root.outputs[output] if isinstance(output, int) else output
        self.statements[old] = Statement(tuple(value.name or "" for value in operands), compute)

    def state_packed(
        self, new: ir.Value, old: ir.Value, index: ir.Value, shape: Sequence[int]
    ) -> None:
        """Tell validation that a value holds these rows of an old one, in a shape with one -1."""
        self.packed[new.name or ""] = Packed(old.name or "", index.name or "", tuple(shape))

    def _standard_signature(
        self, op_type: str, operands: list[Operand], keywords: dict[str, Any]
    ) -> Signature:
        """Give the signature at the model's opset; decline if only a later one fits the call."""
        types = [(position, _dtype(given)) for position, given in enumerate(operands)]
        for opset in range(self.opset, onnx.defs.onnx_opset_version() + 1):
            formal = signature("", op_type, opset)
            if (
                formal is not None
                and len(operands) <= formal.schema.max_input
                and all(name in formal.defaults or name in formal.inputs for name in keywords)
                and all(dtype is None or formal.accepts(at, dtype) for at, dtype in types)
            ):
                self.require_opset(opset, f"this form of {op_type}")
                return formal
        raise Refusal(f"ONNX has no such form of {op_type}")

    def _value(
        self, given: Operand, position: int, operands: list[Operand], formal: Signature | None
    ) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        if isinstance(given, np.ndarray | np.generic):
            return self.constant(given)
        if not isinstance(given, int | float | Sequence):
            return given.value
        for other, peer in enumerate(operands):
            agrees = formal and formal.type_variable(other) == formal.type_variable(position)
            if agrees and (dtype := _dtype(peer)):
                return self.constant(given, dtype)
        is_float = np.size(given) and np.asarray(given).dtype.kind == "f"
        return self.constant(given, ir.DataType.FLOAT if is_float else ir.DataType.INT64)


def _dtype(given: Operand) -> ir.DataType | None:
    if isinstance(given, ir.Value):
        return given.dtype
    if isinstance(given, np.ndarray | np.generic):
        return ir.DataType.from_numpy(given.dtype)
    if given is None or isinstance(given, int | float | Sequence):
        return None
    return given.value.dtype


def _attribute(name: str, given: Any) -> ir.Attr:
    if isinstance(given, ir.Attr):
        return given
    if isinstance(given, int | np.integer):
        return ir.AttrInt64(name, int(given))
    if isinstance(given, list | tuple) and given and all(type(item) is int for item in given):
        return ir.AttrInt64s(name, given)  # The general way tries protocol after protocol.
    return ir.convenience.convert_attribute(name, given)
