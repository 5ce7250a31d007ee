"""The simplified graph as JSON, which the store keeps so that a restart imports nothing."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from packwell.errors import InvalidState
from packwell.graph.ir import TABLE_BYTES, Graph, Node, Port, Value, Weight
from packwell.graph.origins import Origins
from packwell.operators import Source, TensorSpec

FORMAT = 2
IMPORTER = 4
"""Raise it when import, a pass or an adaptation changes: stores then import their files again."""

_INLINE_BYTES = 1 << 14  # smaller constants stand in the JSON itself


class Unpacked(NamedTuple):
    """A blueprint's graph, whose tables have not been read."""

    graph: Graph
    values: list[Value]
    tables: dict[int, Source]  # their bytes, by their values' numbers


class SerializedGraph:
    """A simplified model as data. It depends on no CPU target and no packed layout.

    `tensors` are by digest. Every load reads or maps the `constants` among them; the rest are
    layers' weights, which are read only to be packed.
    """

    def __init__(self, document: dict[str, Any], tensors: Mapping[str, Source]) -> None:
        self._document = document
        self.tensors = tensors
        self.onnx_file: Callable[[], str | PathLike[str] | bytes] | None = None
        """Gives the file again, if it has inputs with defaults that a request may override."""

    @classmethod
    def from_graph(
        cls, graph: Graph, defaults: Sequence[Port] = (), origins: Origins[Value] | None = None
    ) -> "SerializedGraph":
        writer = _Writer()
        document = {"format": FORMAT, **writer.graph(graph), "values": writer.values}
        document["defaults"] = [writer.port(port) for port in defaults]
        document["origins"] = writer.write(origins)
        document["tensors"] = {d: [s.dtype.name, s.shape] for d, s in writer.tensors.items()}
        return cls(document, writer.tensors)

    @classmethod
    def from_json(
        cls, text: str, tensor: Callable[[str, tuple[int, ...], np.dtype], Source]
    ) -> "SerializedGraph":
        """Read what `to_json` wrote. `tensor(digest, shape, dtype)` finds each of `tensors`."""
        document = json.loads(text)
        if document["format"] > FORMAT:
            raise InvalidState(
                f"the model was stored in format {document['format']}, by a newer packwell: "
                f"this one reads formats up to {FORMAT}"
            )
        described = document["tensors"].items()
        return cls(
            document, {d: tensor(d, tuple(shape), np.dtype(t)) for d, (t, shape) in described}
        )

    def to_json(self) -> str:
        return json.dumps(self._document, separators=(",", ":"))

    @property
    def constants(self) -> frozenset[str]:
        return self.tables | self._digests("$constant")

    @property
    def tables(self) -> frozenset[str]:
        return self._digests("$table")

    @property
    def origins(self) -> Origins[int]:
        """What the import recorded of its file. A blueprint from elsewhere has empty records."""
        nothing = Origins[int](initializers=[], modules={}, namesakes=[], has_unnamed_layers=False)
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
        """Make a new graph, whose layers have `Source`s for weights."""
        graph, values, tables = self.unpacked()
        for number, source in tables.items():
            read_table(values[number], source)
        return graph

    def unpacked(self) -> Unpacked:
        values, tables = list[Value](), {}
        for entry in self._document["values"]:
            if "$table" in entry:
                tables[len(values)], shape = self.tensors[entry["$table"]], tuple(entry["shape"])
                values.append(Value(np.dtype(entry["dtype"]), len(shape), weight=Weight(0, shape)))
            else:
                is_computed = len(entry) == 1
                values.append(
                    Value(np.dtype(entry["dtype"])) if is_computed else Value.of(self._read(entry))
                )
        return Unpacked(self._graph(self._document, values), values, tables)

    def _digests(self, kind: str) -> frozenset[str]:
        return frozenset(entry[kind] for entry in self._document["values"] if kind in entry)

    def _graph(self, document: Mapping[str, Any], values: list[Value]) -> Graph:
        nodes = [
            Node(
                entry["op"],
                [None if number is None else values[number] for number in entry["inputs"]],
                [values[number] for number in entry["outputs"]],
                self._read(entry["attributes"])
                | {
                    name: self._graph(body, values)
                    for name, body in entry.get("bodies", {}).items()
                },
                entry["label"],
            )
            for entry in document["nodes"]
        ]
        inputs, outputs = (self._ports(document[side], values) for side in ("inputs", "outputs"))
        return Graph(inputs, outputs, nodes)

    def _ports(self, entries: list[dict[str, Any]], values: list[Value]) -> list[Port]:
        return [
            Port(e["name"], values[e["value"]], None if e["shape"] is None else tuple(e["shape"]))
            for e in entries
        ]

    def _specs(self, side: str) -> tuple[TensorSpec, ...]:
        values = [Value(np.dtype(entry["dtype"])) for entry in self._document["values"]]
        return tuple(port.spec for port in self._ports(self._document[side], values))

    def _read(self, item: Any) -> Any:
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
    """Equal for two graphs that are the same in all but the `Weight`s that they stand for."""
    writer = _Writer()
    document = writer.graph(graph), writer.values, [value.weight for value in writer.numbers]
    return blake3(
        json.dumps(document, default=lambda layer: repr(layer.signature)).encode()
    ).hexdigest()


def bytes_of(array: np.ndarray) -> Source:
    """A table's source. It is the same as that of its bytes in the ONNX file."""
    return Source.of(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def read_table(value: Value, source: Source) -> None:
    """Make an `Unpacked` graph's table a plain constant."""
    assert value.weight
    value.data, value.weight = source.load().view(value.dtype).reshape(value.weight.shape), None


class _Writer:
    def __init__(self) -> None:
        self.values: list[dict[str, Any]] = []
        self.tensors: dict[str, Source] = {}
        self.numbers: dict[Value, int] = {}

    def graph(self, graph: Graph) -> dict[str, Any]:
        return {
            "inputs": [self.port(port) for port in graph.inputs],
            "nodes": [self.node(node) for node in graph.nodes],
            "outputs": [self.port(port) for port in graph.outputs],
        }

    def port(self, port: Port) -> dict[str, Any]:
        return {"name": port.name, "value": self._number(port.value), "shape": port.shape}

    def node(self, node: Node) -> dict[str, Any]:
        bodies = {name: self.graph(body) for name, body in node.bodies.items()}
        return {
            "op": node.op,
            "label": node.label,
            "inputs": [None if value is None else self._number(value) for value in node.inputs],
            "outputs": [self._number(value) for value in node.outputs],
            "attributes": self.write({k: v for k, v in node.attributes.items() if k not in bodies}),
        } | ({"bodies": bodies} if bodies else {})

    def _number(self, value: Value) -> int:
        if value not in self.numbers:
            self.numbers[value] = len(self.values)
            entry: dict[str, Any] = {"dtype": value.dtype.name}
            if value.data is not None and value.data.nbytes >= TABLE_BYTES:
                entry |= {"$table": self._digest(bytes_of(value.data)), "shape": value.data.shape}
            elif value.data is not None and value.data.nbytes > _INLINE_BYTES:
                entry["$constant"] = self._digest(Source.of(value.data.copy()))  # frees the file
            elif value.data is not None:
                entry = self.write(value.data)
            self.values.append(entry)
        return self.numbers[value]

    def _digest(self, source: Source) -> str:
        self.tensors[source.digest] = source
        return source.digest

    def write(self, item: Any) -> Any:
        match item:
            case Source():
                return {"$source": self._digest(item)}
            case Value():
                return self.numbers[item]
            case np.ndarray():
                text = base64.b64encode(
                    item.astype(item.dtype.newbyteorder("<")).tobytes()
                ).decode()
                return {"$bytes": text, "dtype": item.dtype.name, "shape": item.shape}
            case dict():
                return {key: self.write(value) for key, value in item.items()}
            case list():
                return [self.write(value) for value in item]
        return item
