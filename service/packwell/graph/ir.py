"""The intermediate representation, which import produces, the passes rewrite and lowering reads."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from packwell.operators import TensorSpec

TABLE_BYTES = 1 << 16
"""A constant of this size, if it is no layer's weights, is a cache entry of its own."""

_MOST_SETTINGS = 16  # Fewer floats are scales, bounds and the like, which plans may depend on.


class Weight(NamedTuple):
    """A constant that each model has for itself: its place in their `Weights`, and its shape."""

    number: int
    shape: tuple[int, ...]


@dataclass(eq=False)
class Value:
    """A tensor between nodes. A constant has `data`."""

    dtype: np.dtype
    rank: int | None = None
    data: np.ndarray | None = None
    element: np.dtype | None = None
    """While a sequence is imported, the type of its tensors. Its own `dtype` is object."""
    weight: Weight | None = None
    """In a graph that models share, this stands in place of `data`."""

    @classmethod
    def of(cls, data: ArrayLike, dtype: DTypeLike | None = None) -> "Value":
        array = np.asarray(data, dtype)
        return cls(array.dtype, array.ndim, array)

    @property
    def is_learnt(self) -> bool:
        """Whether it is a constant in which models of one architecture may differ."""
        if self.data is None:
            return self.weight is not None
        is_vector = self.dtype.kind == "f" and self.data.size > _MOST_SETTINGS
        return is_vector or self.data.nbytes >= TABLE_BYTES

    def blank(self) -> "Value":
        """A new value of the same type, of which nothing else is known."""
        return Value(self.dtype, element=self.element)


@dataclass(eq=False)
class Node:
    """One operation. `label` names the ONNX node that it came from, for messages."""

    op: str
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any] = field(default_factory=dict)
    label: str = ""
    origin: Any = None
    """During an import, the `FusedLayer` that a Layer node was made from."""

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        return [value for value in self.inputs if value is not None]

    @property
    def function(self) -> str | None:
        """The name of the function, if this is a Map that applies just one to its inputs."""
        if self.op != "Map" or len(self.attributes["formula"]) > 1:
            return None
        name, *arguments = self.attributes["formula"][0]
        return name if arguments == list(range(len(self.inputs))) else None

    @property
    def bodies(self) -> dict[str, "Graph"]:
        """The subgraphs of an If, a Loop or a Scan."""
        return {name: each for name, each in self.attributes.items() if isinstance(each, Graph)}

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def constant(self, position: int) -> np.ndarray | None:
        value = self.input(position)
        return None if value is None else value.data


def pointwise(function: str, inputs: Sequence[Value], output: Value, label: str) -> Node:
    """Make a Map node that applies one function."""
    attributes = {"formula": [[function, *range(len(inputs))]], "dtype": output.dtype.name}
    return Node("Map", list(inputs), [output], attributes, label)


@dataclass
class Port:
    """An input or output of the model. A free axis is -1; `shape` is None if not declared."""

    name: str
    value: Value
    shape: tuple[int, ...] | None

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, self.value.dtype, (-1,) if self.shape is None else self.shape)


@dataclass
class Graph:
    """A model's ports, and its nodes in topological order."""

    inputs: list[Port]
    outputs: list[Port]
    nodes: list[Node]

    def all_nodes(self) -> Iterator[Node]:
        """The nodes, each followed by those of its bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.all_nodes()

    def all_graphs(self) -> list["Graph"]:
        """This graph, and all the bodies within it."""
        return [self, *(body for node in self.all_nodes() for body in node.bodies.values())]

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def consumers(self) -> dict[Value, list[Node | None]]:
        """Map each value to its readers, once for each use. None stands for a graph output."""
        readers: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.operands:
                readers[value].append(node)
        for port in self.outputs:
            readers[port.value].append(None)
        return readers

    def constants(self) -> dict[Value, np.ndarray]:
        """The constants that nodes or outputs read."""
        return {value: value.data for value in self.consumers() if value.data is not None}

    def needed_for(self, results: Sequence[Value], but: str = "") -> list[Node]:
        """The nodes that `results` depend on, in order, other than through the operation `but`."""
        needed, kept = set(results), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.operands if node.op != but else ())
                kept.append(node)
        return kept[::-1]

    def prune(self) -> None:
        self.nodes = self.needed_for([port.value for port in self.outputs])
