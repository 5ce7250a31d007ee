"""What a translation writes with. It takes a node's inputs, and its attributes as keywords.

A translation may use the IR's operations (`t.node`), formulas (`t.compute`), or other ONNX
operators in their latest form (`t.MatMul(a, b)`), whose inputs are checked against their schemas.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from packwell.formats.onnx.schemas import LAST_REVIEWED, operator_schema
from packwell.graph.ir import FLOAT32, INT64, Graph, Node, Port, Value
from packwell.graph.operations.formulas import flattened

Made = Value | Sequence[Value]
Table = dict[str, Callable[..., Made]]
Body = Callable[[Sequence[Value]], Graph]
"""Imports a subgraph, given values of its inputs' types."""


@dataclass
class Translator:
    """Collects the nodes that stand for one ONNX node."""

    table: Mapping[str, Callable[..., Made]]
    label: str
    opset: int
    outputs: Sequence[str]  # their names; an unwanted one is empty
    captured: list[Value] = field(default_factory=list)  # the outer values that its bodies read
    nodes: list[Node] = field(default_factory=list)

    def __getattr__(self, op: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: self.apply(op, 1, *inputs, **attributes)[0]

    def apply(self, op: str, outputs: int, *given: Any, **attributes: Any) -> list[Value]:
        """Translate an ONNX operator with so many outputs. Python's numbers become constants."""
        inputs, schema = _as_values(given), operator_schema(op, LAST_REVIEWED)
        schema.check_inputs(inputs)
        schema.check_names(attributes)
        inner = replace(self, opset=LAST_REVIEWED, outputs=["wanted"] * outputs)
        made = self.table[op](inner, *inputs, **attributes)
        return [made] if isinstance(made, Value) else list(made)

    def wants(self, output: int) -> bool:
        return any(self.outputs[output : output + 1])

    def several(
        self,
        op: str,
        inputs: Sequence[Value | None],
        types: Sequence[np.dtype | Value],
        **attributes: Any,
    ) -> list[Value]:
        outputs = [each.blank() if isinstance(each, Value) else Value(each) for each in types]
        self.nodes.append(Node(op, list(inputs), outputs, attributes, self.label))
        return outputs

    def node(self, op: str, x: Value, *others: Value | None, **attributes: Any) -> Value:
        """Add a node whose result has the type of `x`, or that of its `dtype` attribute."""
        dtype = np.dtype(attributes.get("dtype", x.dtype))
        return self.several(op, [x, *others], [dtype], **attributes)[0]

    def compute(self, expression: list[Any], dtype: np.dtype | None = None) -> Value:
        """Add a formula. Without `dtype`, it is typed like its first tensor of numbers."""
        formula, leaves = flattened(expression)
        dtypes = [leaf.dtype for leaf in leaves if isinstance(leaf, Value)]
        real = np.result_type(FLOAT32, *(each for each in dtypes if each.kind == "f"))
        whole = real if any(each.kind == "f" for each in dtypes) else INT64
        first, *others = (
            leaf
            if isinstance(leaf, Value)
            else Value.of(leaf, whole if type(leaf) is int else real)
            for leaf in leaves
        )
        made = dtype or next((each for each in dtypes if each.kind != "b"), dtypes[0])
        return self.node("Map", first, *others, formula=formula, dtype=made.name)

    def size(self, x: Value, axis: int) -> Value:
        """The length of an axis, as a scalar."""
        return self.Gather(self.Shape(x), axis)

    def positions(self, x: Value, axis: int) -> Value:
        """The indices along an axis."""
        return self.Range(0, self.size(x, axis), 1)

    def moved(self, x: Value, source: int, destination: int) -> Value:
        return self.node("MoveAxis", x, source=source, destination=destination)

    def scan(
        self,
        turn: Callable[..., Sequence[Value]],
        states: Sequence[Value],
        sequences: Sequence[Value],
        backwards: int,
    ) -> list[Value]:
        """Add a Scan over matrices. `turn(t, *states, *slices)` may read any outer value."""
        inner, own = replace(self, nodes=[]), [Value(x.dtype, 2) for x in (*states, *sequences)]
        made = turn(inner, *own)
        known = {*own, *(value for node in inner.nodes for value in node.outputs)}
        read = (value for node in inner.nodes for value in node.operands)
        outer = {
            value: value.blank() for value in read if not value.is_constant and value not in known
        }
        for node in inner.nodes:
            node.inputs = [value and outer.get(value, value) for value in node.inputs]
        ports = (
            [Port("", value, None) for value in side] for side in ([*own, *outer.values()], made)
        )
        return self.several(
            "Scan",
            [*states, *sequences, *outer],
            made,
            body=Graph(next(ports), next(ports), inner.nodes),
            captured=len(outer),
            num_scan_inputs=len(sequences),
            scan_input_directions=[backwards] * len(sequences),
            scan_output_directions=[backwards] * (len(made) - len(states)),
        )


def _as_values(given: Sequence[Any]) -> list[Value | None]:
    """Whole numbers and lists become int64, and other numbers take the tensors' float type."""
    floats = (each.dtype for each in given if isinstance(each, Value) and each.dtype.kind == "f")
    real = next(floats, FLOAT32)
    return [
        each
        if each is None or isinstance(each, Value)
        else Value.of(each, real if type(each) is float else INT64)
        for each in given
    ]


def direct(op: str, **fixed: Any) -> Callable[..., Made]:
    """Translate an operator that the IR has as it is."""
    return lambda t, *inputs, **attributes: t.node(op, *inputs, **attributes, **fixed)


def listed(op: str, *names: str, **fixed: Any) -> Callable[..., Value]:
    """Translate an operator whose inputs after the first were attributes in older opsets."""

    def translate(t: Translator, x: Value, *inputs: Value | None, **attributes: Any) -> Value:
        older = [integers(attributes.pop(name, None)) for name in names]
        return t.node(op, x, *(inputs or older), **attributes, **fixed)

    return translate


def integers(numbers: Sequence[int] | None) -> Value | None:
    return None if numbers is None else Value.of(numbers, INT64)
