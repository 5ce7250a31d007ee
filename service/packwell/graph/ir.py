"""The intermediate representation: importers make it, passes rewrite it, and lowering reads it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from packwell.graph.magnitudes import is_moderate
from packwell.operators import Source, TensorSpec
from packwell_kernels.datatypes import NARROW_FLOATS

FLOAT32 = np.dtype(np.float32)
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)
BOOL = np.dtype(np.bool_)

TABLE_BYTES = 1 << 16
"""A constant of this size, if it is no layer's weights, is a cache entry of its own."""

_MOST_SETTINGS = 16  # Fewer floats are scales, bounds and the like, which plans may depend on.


class Weight(NamedTuple):
    """Stands for a constant that each model has for itself, at `number` among its `Weights`."""

    number: int
    shape: tuple[int, ...]


class Value:
    """A tensor between nodes, or a constant.

    A constant records how its values were used. Models that share an import may differ in a tensor
    only if nothing has read its `data`, since whatever was read may have shaped the graph. So ask
    `is_constant` or `shape` where the values do not matter.
    """

    def __init__(
        self,
        dtype: np.dtype,
        rank: int | None = None,
        *,
        element: np.dtype | None = None,
        weight: Weight | None = None,
    ) -> None:
        self.dtype, self.rank = dtype, rank
        self.element = element
        """If this is a sequence, whose own `dtype` is object, the type of its tensors."""
        self.weight = weight
        """In a graph that models share, this stands in place of `data`."""
        self.number = -1
        """Its place among the values of the serialized graph that it was read from."""
        self.table: Source | None = None
        """The bytes of a large constant of such a graph, until `read_table` reads them."""
        self.was_read = False
        self.must_be_moderate = False
        self.conversions = 0
        self._data: np.ndarray | None = None

    @classmethod
    def of(cls, data: ArrayLike, dtype: DTypeLike | None = None) -> "Value":
        """Make a constant."""
        array = np.asarray(data, dtype)
        value = cls(array.dtype, array.ndim)
        value.data = array
        return value

    @classmethod
    def widened(cls, stored: np.ndarray) -> "Value":
        """Make a constant of f32 that keeps its narrower floats, for the layers and tables."""
        value = cls.of(stored)
        value.dtype = FLOAT32
        return value

    @property
    def data(self) -> np.ndarray | None:
        """A constant's values, or None. From here on they count as read."""
        self.was_read = True
        if self._data is not None and self.is_widened:
            return self._data.astype(FLOAT32)
        return self._data

    @data.setter
    def data(self, array: np.ndarray | None) -> None:
        self._data = array

    def take_data_of(self, other: "Value") -> None:
        """Become the same constant, which then counts as read. Narrow floats stay narrow."""
        other.was_read = True
        self._data, self.rank = other._data, other.rank

    @property
    def stored_dtype(self) -> np.dtype:
        return self.dtype if self._data is None else self._data.dtype

    @property
    def is_widened(self) -> bool:
        return self.dtype == FLOAT32 and self.stored_dtype in NARROW_FLOATS

    def read_table(self) -> None:
        """Read the `table`, which makes this a plain constant."""
        assert self.table and self.weight
        self.data = self.table.load().view(self.dtype).reshape(self.weight.shape)
        self.table = self.weight = None

    def is_moderate(self) -> bool:
        """Return whether a constant is far from overflow and underflow.

        If it is, it does not count as read: any other moderate tensor may still take its place.
        """
        assert self._data is not None
        if is_moderate(self._data):
            self.must_be_moderate = True
            return True
        self.was_read = True
        return False

    def converted(
        self, conversion: Callable[[np.ndarray], np.ndarray], as_stored: bool = False
    ) -> Source:
        """Convert a constant into a layer's weights or bias, without counting it as read.

        With `as_stored`, narrow floats are not widened first.
        """
        assert self._data is not None
        self.conversions += 1
        array, dtype = self._data, self.stored_dtype if as_stored else self.dtype

        # It is made again only if it must be packed, so that no second copy of a model is held.
        def load() -> np.ndarray:
            return conversion(array.astype(dtype, copy=False))

        return replace(Source.of(load()), load=load)

    @property
    def is_constant(self) -> bool:
        return self._data is not None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a constant, or of a weight."""
        known = self.weight or self._data
        assert known is not None
        return known.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_one_number(self) -> bool:
        return self.is_constant and self.size == 1

    @property
    def is_learnt(self) -> bool:
        """Whether it is a constant in which models of one architecture may differ."""
        if not self.is_constant:
            return self.weight is not None
        is_vector = self.dtype.kind == "f" and self.size > _MOST_SETTINGS
        return is_vector or self.nbytes >= TABLE_BYTES

    def blank(self) -> "Value":
        """Return a new value of the same type, of which nothing else is known."""
        return Value(self.dtype, element=self.element)


@dataclass(eq=False)
class Node:
    """One operation. `label` names the file's node that it came from, for messages."""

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
        """Return an optional input, or None if it is absent."""
        return self.inputs[position] if position < len(self.inputs) else None

    def constant(self, position: int) -> np.ndarray | None:
        """Return an input's values, or None if it is absent or is no constant."""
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
        """Yield the nodes, each followed by those of its bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.all_nodes()

    def all_graphs(self) -> list["Graph"]:
        """Return this graph, and all the bodies within it."""
        return [self, *(body for node in self.all_nodes() for body in node.bodies.values())]

    def producers(self) -> dict[Value, Node]:
        """Map each computed value to the node that makes it."""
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
        """Return the constants that nodes or outputs read."""
        return {value: value.data for value in self.consumers() if value.data is not None}

    def needed_for(self, results: Sequence[Value], but: str = "") -> list[Node]:
        """Return the nodes that `results` depend on, except through the operation `but`."""
        needed, kept = set(results), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                if node.op != but:
                    needed.update(node.operands)
                kept.append(node)
        return kept[::-1]

    def prune(self) -> None:
        """Remove the nodes that no output depends on."""
        self.nodes = self.needed_for([port.value for port in self.outputs])
