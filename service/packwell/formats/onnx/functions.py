"""Expands functions for the importer, within the budget, and gives all tensors unique names.

`onnx.inliner` has no limit, drops default attributes, and refuses a function of another opset.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from types import MappingProxyType
from typing import Any, NamedTuple

import onnx

from packwell.errors import InvalidParameter, TooLarge, UnsupportedParameter
from packwell.formats.onnx.module_names import ModuleScope, scope_of
from packwell.graph.load_meter import LoadMeter

STANDARD_DOMAINS = ("", "ai.onnx")
_DEEPEST = 100  # nested calls
_DEEPEST_BODY = 24
_NAME_BYTES = 256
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
    bodies: Mapping[str, "FlatGraph"] = MappingProxyType({})
    captured: Sequence[str] = ()  # the outer tensors that its bodies read


class FlatGraph(NamedTuple):
    """The body of an If, a Loop or a Scan."""

    inputs: Sequence[str]
    outputs: Sequence[tuple[str, onnx.ValueInfoProto]]
    initializers: Mapping[str, onnx.TensorProto]
    nodes: Sequence[FlatNode]

    @property
    def captured(self) -> list[str]:
        own = {"", *self.inputs, *self.initializers, *(n for e in self.nodes for n in e.outputs)}
        read = [name for node in self.nodes for name in (*node.inputs, *node.captured)]
        return [name for name in (*read, *(name for name, _ in self.outputs)) if name not in own]


class _Scope(NamedTuple):
    """Where a node stands: its opset, its tensors' unique names, and its call's attributes."""

    opset: int
    rename: Callable[[str], str]
    attributes: _Attributes
    place: str = ""
    depth: int = 0  # the bodies round it


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto], default: int = 0) -> int:
    return max((o.version for o in imports if o.domain in STANDARD_DOMAINS), default=default)


class Expander:
    """Replaces each call of a function by its body."""

    def __init__(self, model: onnx.ModelProto, meter: LoadMeter) -> None:
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.scopes: dict[str, ModuleScope | None] = {}  # of the nodes, by their labels
        self._model, self._meter = model, meter
        self._measures: dict[_Key, tuple[int, int]] = {}
        self._numbers = count()  # of calls and bodies

    def flat_nodes(self) -> list[FlatNode]:
        """The graph's nodes, with the model's own functions expanded."""
        nodes = self._model.graph.node
        calls = (key for node in _with_bodies(nodes) if (key := _key(node)) in self.functions)
        self._meter.charge_expansion(sum(self.measure(key, ())[0] for key in calls))
        scope = _Scope(standard_opset(self._model.opset_import), lambda name: name, {})
        return list(self.expand(nodes, scope))

    def standard_function(
        self, node: FlatNode, schema: Any, types: Sequence[onnx.TypeProto]
    ) -> list[FlatNode]:
        """The nodes by which ONNX defines an operator, for inputs of these types."""
        versions = (
            schema.function_opset_versions or schema.context_dependent_function_opset_versions
        )
        version = max((each for each in versions if each <= node.opset), default=min(versions))
        if schema.has_function:
            content = schema.get_function_with_opset_version(version)
        else:
            call = onnx.helper.make_node(node.op, node.inputs, node.outputs)
            call.attribute.extend(node.attributes.values())
            for attribute, name in zip(call.attribute, node.attributes, strict=True):
                attribute.name = name
            given = [each.SerializeToString() for each in types]
            try:
                content = schema.get_context_dependent_function_with_opset_version(
                    version, call.SerializeToString(), given
                )
            except (ValueError, RuntimeError, onnx.shape_inference.InferenceError) as error:
                raise UnsupportedParameter(f"ONNX cannot expand it: {error}") from error
        function = onnx.FunctionProto.FromString(content)
        if not function.node:
            raise UnsupportedParameter("ONNX cannot expand it for these inputs and attributes")
        defaults = (each.default_value for each in schema.attributes.values())
        function.attribute_proto.extend(each for each in defaults if each.type)
        self._meter.charge_expansion(sum(1 for _ in _with_bodies(function.node)))
        inner = self._call(node, function, _Scope(node.opset, str, {}))
        return [each._replace(label=node.label) for each in inner]

    def measure(self, key: _Key, callers: tuple[_Key, ...]) -> tuple[int, int]:
        """The nodes that one call expands to, calls included, and how deeply they nest."""
        if key in callers:
            raise InvalidParameter(f"the model's function {key[1]!r} calls itself")
        if key not in self._measures and len(callers) < _DEEPEST:
            function, depth = self.functions[key], 1
            size = _weight(function.input, function.output, function.attribute_proto)
            for node in _with_bodies(function.node):
                size += _weight(node.input, node.output, node.attribute)
                if _key(node) in self.functions:
                    inner_size, inner_depth = self.measure(_key(node), (*callers, key))
                    size, depth = size + inner_size - 1, max(depth, 1 + inner_depth)
            self._measures[key] = size, depth
        if key not in self._measures or self._measures[key][1] > _DEEPEST:
            raise TooLarge(f"the model's functions nest deeper than the limit of {_DEEPEST}")
        return self._measures[key]

    def expand(self, nodes: Iterable[onnx.NodeProto], scope: _Scope) -> Iterator[FlatNode]:
        for number, node in enumerate(nodes):
            standard = node.domain in STANDARD_DOMAINS
            op = node.op_type if standard else f"{node.domain}.{node.op_type}"
            label = (
                f"{op} node {node.name!r}"
                if node.name
                else f"{op} node number {number}{scope.place}"
            )
            self.scopes[label] = scope_of(node)
            inputs, outputs = ([*map(scope.rename, side)] for side in (node.input, node.output))
            attributes = self._bound(node, scope.attributes)
            flat = FlatNode(op, label, scope.opset, inputs, outputs, attributes)
            if function := self.functions.get(_key(node)):
                yield from self._call(flat, function, scope)
                continue
            graphs = (each for each in node.attribute if each.HasField("g"))
            bodies = {each.name: self._body(each.g, scope, each.name) for each in graphs}
            captured = dict.fromkeys(name for body in bodies.values() for name in body.captured)
            self._meter.charge(_NAME_BYTES * len(captured))
            yield flat._replace(bodies=bodies, captured=list(captured)) if bodies else flat

    def _call(
        self, node: FlatNode, function: onnx.FunctionProto, outer: _Scope
    ) -> Iterator[FlatNode]:
        if len(node.inputs) > len(function.input) or len(node.outputs) > len(function.output):
            raise InvalidParameter(f"{node.label} has more inputs or outputs than its function")
        self._meter.charge(function.ByteSize())
        opset, call = standard_opset(function.opset_import, node.opset), next(self._numbers)
        given = {each.name: each for each in function.attribute_proto} | dict(node.attributes)
        names = dict.fromkeys(["", *function.input], "")
        names.update(zip(function.input, node.inputs, strict=False))
        for formal, actual in zip(function.output, node.outputs, strict=False):
            if actual and names.setdefault(formal, actual) != actual:  # an input, or listed twice
                yield FlatNode("Identity", node.label, opset, [names[formal]], [actual], {})

        def rename(name: str) -> str:
            return names.get(name, f"{name} in call {call}")

        place = f" of function {function.name!r}"
        yield from self.expand(function.node, _Scope(opset, rename, given, place, outer.depth))

    def _body(self, graph: onnx.GraphProto, outer: _Scope, attribute: str) -> FlatGraph:
        if outer.depth >= _DEEPEST_BODY:
            raise TooLarge(f"branches and loops nest deeper than the limit of {_DEEPEST_BODY}")
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for node in graph.node for name in node.output if name)
        body = next(self._numbers)

        def rename(name: str) -> str:
            return f"{name} in body {body}" if name in own else outer.rename(name)

        scope = outer._replace(rename=rename, place=f" of {attribute}", depth=outer.depth + 1)
        initializers = {rename(tensor.name): tensor for tensor in graph.initializer}
        inputs = [name for info in graph.input if (name := rename(info.name)) not in initializers]
        outputs = [(rename(info.name), info) for info in graph.output]
        return FlatGraph(inputs, outputs, initializers, list(self.expand(graph.node, scope)))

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


def _with_bodies(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_bodies(attribute.g.node)


def _key(node: onnx.NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _weight(*fields: Sequence[object]) -> int:
    return 1 + sum(map(len, fields)) // _FIELDS_PER_NODE
