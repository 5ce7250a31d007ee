"""Expands a model's local functions for the importer, once the budget allows their size.

`onnx.inliner` has no limit, drops default attributes, and refuses a function of another opset.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import onnx

from packwell.errors import InvalidParameter, TooLarge
from packwell.graph.load_meter import LoadMeter

STANDARD_DOMAINS = ("", "ai.onnx")
_DEEPEST = 100  # nested calls
_FIELDS_PER_NODE = 16  # so many inputs, outputs and attributes count as one more node

_Key = tuple[str, str, str]
_Attributes = Mapping[str, onnx.AttributeProto]


class FlatNode(NamedTuple):
    """An operator with names that are unique in the model, and the opset that defines it."""

    op: str
    label: str
    opset: int
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: _Attributes


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto], default: int = 0) -> int:
    return max((o.version for o in imports if o.domain in STANDARD_DOMAINS), default=default)


def flat_nodes(model: onnx.ModelProto, meter: LoadMeter) -> list[FlatNode]:
    """The graph's nodes, with each call of a local function replaced by its body."""
    expander, opset = _Expander(model, meter), standard_opset(model.opset_import)
    nodes: list[FlatNode] = []
    calls = (key for node in model.graph.node if (key := _key(node)) in expander.functions)
    meter.check_expansion(sum(expander.measure(key, ())[0] for key in calls))
    for number, node in enumerate(model.graph.node):
        attributes = {attribute.name: attribute for attribute in node.attribute}
        names = list(node.input), list(node.output)
        nodes += expander.expand(node, f"number {number}", opset, *names, attributes)
    return nodes


class _Expander:
    def __init__(self, model: onnx.ModelProto, meter: LoadMeter) -> None:
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._meter = meter
        self._measures: dict[_Key, tuple[int, int]] = {}
        self._scopes = count()

    def measure(self, key: _Key, callers: tuple[_Key, ...]) -> tuple[int, int]:
        """The nodes that one call expands to, calls included, and how deeply they nest."""
        if key in callers:
            raise InvalidParameter(f"the model's function {key[1]!r} calls itself")
        if key not in self._measures and len(callers) < _DEEPEST:
            function, depth = self.functions[key], 1
            size = _weight(function.input, function.output, function.attribute_proto)
            for node in function.node:
                size += _weight(node.input, node.output, node.attribute)
                if _key(node) in self.functions:
                    inner_size, inner_depth = self.measure(_key(node), (*callers, key))
                    size, depth = size + inner_size - 1, max(depth, 1 + inner_depth)
            self._measures[key] = size, depth
        if key not in self._measures or self._measures[key][1] > _DEEPEST:
            raise TooLarge(f"the model's functions nest deeper than the limit of {_DEEPEST}")
        return self._measures[key]

    def expand(
        self,
        node: onnx.NodeProto,
        position: str,
        opset: int,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attributes: _Attributes,
    ) -> Iterator[FlatNode]:
        op = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        label = f"{op} node {node.name!r}" if node.name else f"{op} node {position}"
        if (function := self.functions.get(_key(node))) is None:
            yield FlatNode(op, label, opset, inputs, outputs, attributes)
            return
        if len(inputs) > len(function.input) or len(outputs) > len(function.output):
            raise InvalidParameter(f"{label} has more inputs or outputs than its function")
        self._meter.charge(function.ByteSize())
        opset, scope = standard_opset(function.opset_import, opset), next(self._scopes)
        given = {default.name: default for default in function.attribute_proto} | dict(attributes)
        names = dict.fromkeys(["", *function.input], "") | dict(
            zip(function.input, inputs, strict=False)
        )
        for formal, actual in zip(function.output, outputs, strict=False):
            if actual and names.setdefault(formal, actual) != actual:  # an input, or listed twice
                yield FlatNode("Identity", label, opset, [names[formal]], [actual], {})
        for number, inner in enumerate(function.node):
            renamed = (
                [names.get(name, f"{name} in call {scope}") for name in side]
                for side in (inner.input, inner.output)
            )
            position = f"number {number} of function {function.name!r}"
            bound = self._bound(inner, given)
            yield from self.expand(inner, position, opset, next(renamed), next(renamed), bound)

    def _bound(self, node: onnx.NodeProto, given: _Attributes) -> _Attributes:
        """A node's attributes, with those that refer to its function's replaced or left out."""
        bound = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                bound[attribute.name] = attribute
            elif attribute.ref_attr_name in given:
                bound[attribute.name] = value = given[attribute.ref_attr_name]
                self._meter.charge(value.ByteSize())
        return bound


def _key(node: onnx.NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _weight(*fields: Sequence[object]) -> int:
    return 1 + sum(map(len, fields)) // _FIELDS_PER_NODE
