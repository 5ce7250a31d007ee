"""Writes a simplified graph as JSON, which a store keeps so that a restart imports nothing."""

import base64
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from blake3 import blake3

from packwell.errors import InvalidState
from packwell.graph.ir import TABLE_BYTES, Graph, Node, Port, Value, Weight
from packwell.graph.origins import Origins
from packwell.operators import Source, TensorSpec

FORMAT = 2
IMPORTER = 7
"""Raise it when an importer, a pass or an adapter's effect changes: stores then import again."""

_INLINE_BYTES = 1 << 14  # Smaller constants stand in the JSON itself.

Reimport = Callable[[Collection[str]], "SerializedGraph"]
"""Imports a model's file again, with these of its `defaults` as inputs in place of constants."""


class SerializedGraph:
    """A simplified graph as data. It depends on no file format, CPU target or packed layout.

    The JSON names its larger `tensors` by their digests. Every load reads or maps the `constants`
    among them. The others are the weights of layers, which are read only to be packed.
    """

    def __init__(self, document: dict[str, Any], tensors: Mapping[str, Source]) -> None:
        self._document = document
        self.tensors = tensors
        self.reimport: Reimport | None = None
        """An importer sets this if the graph has `defaults`."""

    @classmethod
    def from_graph(
        cls, graph: Graph, defaults: Sequence[Port] = (), origins: Origins[Value] | None = None
    ) -> "SerializedGraph":
        """Serialize a graph that the passes have simplified."""
        writer = _Writer()
        document = {"format": FORMAT, **writer.graph(graph), "values": writer.values}
        document["defaults"] = [writer.port(port) for port in defaults]
        document["origins"] = writer.write(origins)
        document["tensors"] = {
            digest: [source.dtype.name, source.shape] for digest, source in writer.tensors.items()
        }
        return cls(document, writer.tensors)

    @classmethod
    def from_json(
        cls, text: str, find_tensor: Callable[[str, tuple[int, ...], np.dtype], Source]
    ) -> "SerializedGraph":
        """Read what `to_json` wrote. `find_tensor` takes a digest, a shape and a type."""
        document = json.loads(text)
        if document["format"] > FORMAT:
            raise InvalidState(
                f"the model was stored in format {document['format']}, by a newer packwell: "
                f"this one reads formats up to {FORMAT}"
            )
        tensors = {
            digest: find_tensor(digest, tuple(shape), np.dtype(dtype))
            for digest, (dtype, shape) in document["tensors"].items()
        }
        return cls(document, tensors)

    def to_json(self) -> str:
        return json.dumps(self._document, separators=(",", ":"))

    @property
    def constants(self) -> frozenset[str]:
        """The digests of the tensors that are not the weights of layers."""
        return self.tables | self._digests("$constant")

    @property
    def tables(self) -> frozenset[str]:
        """The digests of the constants that are large enough to be cache entries."""
        return self._digests("$table")

    @cached_property
    def origins(self) -> Origins[int]:
        """What the import recorded of its source. The records are empty if it recorded nothing."""
        nothing = Origins[int](tensors=[], modules={}, namesakes=[], has_unnamed_layers=False)
        return self._read(self._document.get("origins")) or nothing

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._specs("inputs")

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._specs("outputs")

    @property
    def defaults(self) -> tuple[TensorSpec, ...]:
        """The inputs that have a value of their own, and so are not among `inputs`."""
        return self._specs("defaults") if self._document.get("defaults") else ()

    def graph(self) -> Graph:
        """Make a new graph. Neither its tables nor the weights of its layers are read."""
        values = list(map(self._value, self._document["values"]))
        for number, value in enumerate(values):
            value.number = number
        return self._graph(self._document, values)

    def _digests(self, kind: str) -> frozenset[str]:
        return frozenset(entry[kind] for entry in self._document["values"] if kind in entry)

    def _value(self, entry: Mapping[str, Any]) -> Value:
        if "$table" in entry:
            shape = tuple(entry["shape"])
            value = Value(np.dtype(entry["dtype"]), len(shape), weight=Weight(0, shape))
            value.table = self.tensors[entry["$table"]]
            return value
        if "$constant" in entry or "$bytes" in entry:
            return Value.of(self._read(entry))
        return Value(np.dtype(entry["dtype"]))

    def _graph(self, document: Mapping[str, Any], values: list[Value]) -> Graph:
        nodes = [self._node(entry, values) for entry in document["nodes"]]
        return Graph(_ports(document["inputs"], values), _ports(document["outputs"], values), nodes)

    def _node(self, entry: Mapping[str, Any], values: list[Value]) -> Node:
        inputs = [None if number is None else values[number] for number in entry["inputs"]]
        outputs = [values[number] for number in entry["outputs"]]
        bodies = {name: self._graph(body, values) for name, body in entry.get("bodies", {}).items()}
        attributes = self._read(entry["attributes"]) | bodies
        return Node(entry["op"], inputs, outputs, attributes, entry["label"])

    def _specs(self, side: str) -> tuple[TensorSpec, ...]:
        values = [Value(np.dtype(entry["dtype"])) for entry in self._document["values"]]
        return tuple(port.spec for port in _ports(self._document[side], values))

    def _read(self, item: Any) -> Any:
        """Undo `_Writer.write`, except that values stay numbers."""
        match item:
            case {"$source": digest}:
                return self.tensors[digest]
            case {"$constant": digest}:
                return self.tensors[digest].load()
            case {"$bytes": text, "dtype": name, "shape": shape}:
                stored = np.frombuffer(base64.b64decode(text), np.dtype(name).newbyteorder("<"))
                return stored.astype(name).reshape(shape)
            case dict():
                return {key: self._read(value) for key, value in item.items()}
            case list():
                return [self._read(value) for value in item]
        return item


def digest_of(graph: Graph) -> str:
    """Return a digest that two graphs share if they differ only in their weights' values."""
    writer = _Writer()
    document = writer.graph(graph), writer.values, [value.weight for value in writer.numbers]
    text = json.dumps(document, default=lambda layer: repr(layer.signature))
    return blake3(text.encode()).hexdigest()


def bytes_of(array: np.ndarray) -> Source:
    """Return an array as plain bytes, whose digest is that of the same bytes in a file."""
    return Source.of(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def _ports(entries: list[dict[str, Any]], values: list[Value]) -> list[Port]:
    def port(name: str, value: int, shape: list[int] | None) -> Port:
        return Port(name, values[value], None if shape is None else tuple(shape))

    return [port(**entry) for entry in entries]


class _Writer:
    """Turns a graph into plain data. It numbers the values, and collects the larger tensors."""

    def __init__(self) -> None:
        self.values: list[dict[str, Any]] = []
        self.tensors: dict[str, Source] = {}
        self.numbers: dict[Value, int] = {}

    def graph(self, graph: Graph) -> dict[str, Any]:
        return {
            "inputs": [self.port(port) for port in graph.inputs],
            "nodes": [self._node(node) for node in graph.nodes],
            "outputs": [self.port(port) for port in graph.outputs],
        }

    def port(self, port: Port) -> dict[str, Any]:
        return {"name": port.name, "value": self._number(port.value), "shape": port.shape}

    def write(self, item: Any) -> Any:
        """Turn attributes or records into what JSON can hold."""
        match item:
            case Source():
                return {"$source": self._digest(item)}
            case Value():
                return self.numbers[item]
            case np.ndarray():
                content = item.astype(item.dtype.newbyteorder("<")).tobytes()
                text = base64.b64encode(content).decode()
                return {"$bytes": text, "dtype": item.dtype.name, "shape": item.shape}
            case dict():
                return {key: self.write(value) for key, value in item.items()}
            case list():
                return [self.write(value) for value in item]
        return item

    def _node(self, node: Node) -> dict[str, Any]:
        bodies = {name: self.graph(body) for name, body in node.bodies.items()}
        attributes = {name: each for name, each in node.attributes.items() if name not in bodies}
        entry = {
            "op": node.op,
            "label": node.label,
            "inputs": [None if value is None else self._number(value) for value in node.inputs],
            "outputs": [self._number(value) for value in node.outputs],
            "attributes": self.write(attributes),
        }
        if bodies:
            entry["bodies"] = bodies
        return entry

    def _number(self, value: Value) -> int:
        if value not in self.numbers:
            self.numbers[value] = len(self.values)
            self.values.append(self._value(value))
        return self.numbers[value]

    def _value(self, value: Value) -> dict[str, Any]:
        data, dtype = value.data, value.dtype.name
        if data is None:
            return {"dtype": dtype}
        if data.nbytes >= TABLE_BYTES:
            return {"dtype": dtype, "$table": self._digest(bytes_of(data)), "shape": data.shape}
        if data.nbytes > _INLINE_BYTES:
            # A view would keep the whole file in memory.
            return {"dtype": dtype, "$constant": self._digest(Source.of(data.copy()))}
        return dict(self.write(data))

    def _digest(self, source: Source) -> str:
        self.tensors[source.digest] = source
        return source.digest
