"""Provides the `Translator`, with which a translation writes the IR for one ONNX node.

A translation is a function `(t, *inputs, **attributes)` that returns the node's outputs. It may use
the IR's operations (`t.node`), formulas (`t.compute`), or other ONNX operators in their latest form
(`t.MatMul(a, b)`), whose inputs are checked against their schemas.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from packwell.formats.onnx.schemas import LAST_REVIEWED, operator_schema
from packwell.graph.ir import FLOAT32, INT64, Graph, Node, Port, Value
from packwell.graph.operations.formulas import flattened

Outputs = Value | Sequence[Value]
Translations = dict[str, Callable[..., Outputs]]
"""A table of translations, by the name of their ONNX operator."""
BodyImporter = Callable[[Sequence[Value]], Graph]
"""A function that imports a subgraph, given values that have the types of its inputs."""


@dataclass
class Translator:
    """Collects the IR nodes that stand for one ONNX node."""

    table: Mapping[str, Callable[..., Outputs]]
    label: str  # names the ONNX node in messages
    opset: int
    outputs: Sequence[str]  # The name of an output that the model omits is empty.
    captured: list[Value] = field(default_factory=list)  # the outer values that its bodies read
    nodes: list[Node] = field(default_factory=list)

    def __getattr__(self, op: str) -> Callable[..., Value]:
        """Return a function that applies the ONNX operator `op`, and gives its first output."""
        return lambda *inputs, **attributes: self.apply(op, 1, *inputs, **attributes)[0]

    def apply(self, op: str, output_count: int, *arguments: Any, **attributes: Any) -> list[Value]:
        """Add an ONNX operator in its latest form, and return its outputs.

        Python's numbers and lists among the arguments become constants.
        """
        inputs = _as_values(arguments)
        schema = operator_schema(op, LAST_REVIEWED)
        schema.check_inputs(inputs)
        schema.check_names(attributes)
        inner = replace(self, opset=LAST_REVIEWED, outputs=["wanted"] * output_count)
        results = self.table[op](inner, *inputs, **attributes)
        return [results] if isinstance(results, Value) else list(results)

    def wants(self, output: int) -> bool:
        """Return whether the ONNX node has the optional output of this number."""
        return any(self.outputs[output : output + 1])

    def add_node(
        self,
        op: str,
        inputs: Sequence[Value | None],
        types: Sequence[np.dtype | Value],
        **attributes: Any,
    ) -> list[Value]:
        """Add an IR node, and return one output for each of `types`: a dtype, or a like value."""
        outputs = [type_.blank() if isinstance(type_, Value) else Value(type_) for type_ in types]
        self.nodes.append(Node(op, list(inputs), outputs, attributes, self.label))
        return outputs

    def node(self, op: str, x: Value, *others: Value | None, **attributes: Any) -> Value:
        """Add an IR node with one output, of the type of `x` or of the `dtype` attribute."""
        dtype = np.dtype(attributes.get("dtype", x.dtype))
        return self.add_node(op, [x, *others], [dtype], **attributes)[0]

    def compute(self, expression: list[Any], dtype: np.dtype | None = None) -> Value:
        """Add an elementwise formula, written as nested lists such as `["mul", x, ["exp", y]]`.

        Without `dtype`, the result has the type of the first tensor that is not boolean.
        """
        formula, leaves = flattened(expression)
        dtypes = [leaf.dtype for leaf in leaves if isinstance(leaf, Value)]
        floats = [type_ for type_ in dtypes if type_.kind == "f"]
        float_type = np.result_type(FLOAT32, *floats)
        first, *others = (
            _as_value(leaf, float_type if floats else INT64, float_type) for leaf in leaves
        )
        dtype = dtype or next((type_ for type_ in dtypes if type_.kind != "b"), dtypes[0])
        return self.node("Map", first, *others, formula=formula, dtype=dtype.name)

    def size(self, x: Value, axis: int) -> Value:
        """Return the length of an axis, as a scalar that the graph computes."""
        return self.Gather(self.Shape(x), axis)

    def positions(self, x: Value, axis: int) -> Value:
        """Return the indices along an axis: 0, 1, 2 and so on."""
        return self.Range(0, self.size(x, axis), 1)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        """Move one axis, as `np.moveaxis` does. Unlike Transpose, it needs no known rank."""
        return self.node("MoveAxis", x, source=source, destination=destination)

    def scan(
        self,
        step: Callable[..., Sequence[Value]],
        states: Sequence[Value],
        sequences: Sequence[Value],
        backwards: int,
    ) -> list[Value]:
        """Add a Scan over sequences of matrices. Return its last states, and its stacked outputs.

        `step(t, *states, *slices)` writes the body, and returns the new states and the outputs of
        one step. It may read any outer value.
        """
        inner = replace(self, nodes=[])
        body_inputs = [Value(x.dtype, 2) for x in (*states, *sequences)]
        body_outputs = step(inner, *body_inputs)
        # The outer values that the body reads become further inputs of it.
        local = {*body_inputs, *(value for node in inner.nodes for value in node.outputs)}
        read = (value for node in inner.nodes for value in node.operands)
        outer = {
            value: value.blank() for value in read if not value.is_constant and value not in local
        }
        for node in inner.nodes:
            node.inputs = [value and outer.get(value, value) for value in node.inputs]
        input_ports = [Port("", value, None) for value in (*body_inputs, *outer.values())]
        output_ports = [Port("", value, None) for value in body_outputs]
        return self.add_node(
            "Scan",
            [*states, *sequences, *outer],
            body_outputs,
            body=Graph(input_ports, output_ports, inner.nodes),
            captured=len(outer),
            num_scan_inputs=len(sequences),
            scan_input_directions=[backwards] * len(sequences),
            scan_output_directions=[backwards] * (len(body_outputs) - len(states)),
        )


def _as_value(leaf: Value | float, int_type: np.dtype, float_type: np.dtype) -> Value:
    """Return a leaf of a formula as a value. A Python number becomes a constant."""
    if isinstance(leaf, Value):
        return leaf
    return Value.of(leaf, int_type if type(leaf) is int else float_type)


def _as_values(arguments: Sequence[Any]) -> list[Value | None]:
    """Return an operator's inputs as values. A Python number or list becomes a constant.

    A float takes the type of the first float tensor, and anything else becomes int64.
    """
    floats = (x.dtype for x in arguments if isinstance(x, Value) and x.dtype.kind == "f")
    float_type = next(floats, FLOAT32)
    values: list[Value | None] = []
    for argument in arguments:
        if argument is None or isinstance(argument, Value):
            values.append(argument)
        else:
            values.append(Value.of(argument, float_type if type(argument) is float else INT64))
    return values


def one_to_one(op: str, **fixed: Any) -> Callable[..., Outputs]:
    """Return a translation that adds one node `op`, with the `fixed` attributes added."""
    return lambda t, *inputs, **attributes: t.node(op, *inputs, **attributes, **fixed)


def attributes_as_inputs(op: str, *names: str, **fixed: Any) -> Callable[..., Value]:
    """Return a translation for an operator whose later inputs were attributes in older opsets.

    `names` lists those attributes, in the order of the inputs that replaced them.
    """

    def translate(t: Translator, x: Value, *inputs: Value | None, **attributes: Any) -> Value:
        from_attributes = [int64_constant(attributes.pop(name, None)) for name in names]
        return t.node(op, x, *(inputs or from_attributes), **attributes, **fixed)

    return translate


def int64_constant(numbers: Sequence[int] | None) -> Value | None:
    """Return a list of integers as a constant, or None for an attribute that is absent."""
    return None if numbers is None else Value.of(numbers, INT64)
