"""Inlines ONNX functions within the limits on loading, and gives every tensor a unique name.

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
_DEEPEST_CALL = 100
_DEEPEST_BODY = 24
_NAME_BYTES = 256  # the memory that is charged for each name that a body captures
_FIELDS_PER_NODE = 16  # so many inputs, outputs and attributes count as one more node

_FunctionKey = tuple[str, str, str]  # the domain, the name and the overload
_Attributes = Mapping[str, onnx.AttributeProto]


class FlatNode(NamedTuple):
    """An ONNX node after inlining. Its tensors' names are unique in the whole model."""

    op: str
    label: str  # names the node in messages
    opset: int
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: _Attributes
    bodies: Mapping[str, "FlatGraph"] = MappingProxyType({})
    captured: Sequence[str] = ()  # the outer tensors that its bodies read


class FlatGraph(NamedTuple):
    """The body of an If, a Loop or a Scan after inlining."""

    inputs: Sequence[str]
    outputs: Sequence[tuple[str, onnx.ValueInfoProto]]
    initializers: Mapping[str, onnx.TensorProto]
    nodes: Sequence[FlatNode]

    @property
    def captured(self) -> list[str]:
        """The names of the outer tensors that the body reads."""
        local = {"", *self.inputs, *self.initializers}  # An omitted input has an empty name.
        local.update(name for node in self.nodes for name in node.outputs)
        read = [name for node in self.nodes for name in (*node.inputs, *node.captured)]
        read += [name for name, _ in self.outputs]
        return [name for name in read if name not in local]


class _Scope(NamedTuple):
    """Holds what the nodes of one graph, call or body share while they are expanded."""

    opset: int
    rename: Callable[[str], str]  # gives a tensor its unique name
    attributes: _Attributes  # those of the enclosing call, to which the nodes may refer
    place: str = ""  # ends the label of a node that has no name
    depth: int = 0  # the number of enclosing bodies


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto], default: int = 0) -> int:
    """Return the version of the standard domain among `imports`, or else `default`."""
    versions = (opset.version for opset in imports if opset.domain in STANDARD_DOMAINS)
    return max(versions, default=default)


class Expander:
    """Replaces each call of a function by that function's nodes, and charges them to a meter."""

    def __init__(self, model: onnx.ModelProto, meter: LoadMeter) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.scopes: dict[str, ModuleScope | None] = {}  # each node's PyTorch module, by label
        self._model = model
        self._meter = meter
        self._call_sizes: dict[_FunctionKey, tuple[int, int]] = {}
        self._serial_numbers = count()  # They make the names in calls and bodies unique.

    def flat_nodes(self) -> list[FlatNode]:
        """Return the graph's nodes, with the functions that the model defines inlined.

        The result is measured and charged first, since a small file can expand exponentially.
        """
        nodes = self._model.graph.node
        calls = (key for key in map(_function_key, _with_bodies(nodes)) if key in self._functions)
        self._meter.charge_expansion(sum(self._measure_call(key, ())[0] for key in calls))
        scope = _Scope(standard_opset(self._model.opset_import), lambda name: name, {})
        return list(self._expand(nodes, scope))

    def standard_function(
        self, node: FlatNode, schema: Any, types: Sequence[onnx.TypeProto]
    ) -> list[FlatNode]:
        """Return the nodes by which ONNX defines an operator, for inputs of these types."""
        versions = (
            schema.function_opset_versions or schema.context_dependent_function_opset_versions
        )
        version = max(
            (number for number in versions if number <= node.opset), default=min(versions)
        )
        if schema.has_function:
            content = schema.get_function_with_opset_version(version)
        else:
            call = onnx.helper.make_node(node.op, node.inputs, node.outputs)
            call.attribute.extend(node.attributes.values())
            for attribute, name in zip(call.attribute, node.attributes, strict=True):
                attribute.name = name
            input_types = [type_.SerializeToString() for type_ in types]
            try:
                content = schema.get_context_dependent_function_with_opset_version(
                    version, call.SerializeToString(), input_types
                )
            except (ValueError, RuntimeError, onnx.shape_inference.InferenceError) as error:
                raise UnsupportedParameter(f"ONNX cannot expand it: {error}") from error
        function = onnx.FunctionProto.FromString(content)
        if not function.node:
            raise UnsupportedParameter("ONNX cannot expand it for these inputs and attributes")
        defaults = (attribute.default_value for attribute in schema.attributes.values())
        function.attribute_proto.extend(default for default in defaults if default.type)
        self._meter.charge_expansion(sum(1 for _ in _with_bodies(function.node)))
        parts = self._expand_call(node, function, _Scope(node.opset, str, {}))
        return [part._replace(label=node.label) for part in parts]

    def _measure_call(
        self, key: _FunctionKey, callers: tuple[_FunctionKey, ...]
    ) -> tuple[int, int]:
        """Return how many nodes one call expands to, calls included, and how deeply calls nest."""
        if key in callers:
            raise InvalidParameter(f"the model's function {key[1]!r} calls itself")
        if key not in self._call_sizes and len(callers) < _DEEPEST_CALL:
            function = self._functions[key]
            depth = 1
            size = _cost_in_nodes(function.input, function.output, function.attribute_proto)
            for node in _with_bodies(function.node):
                size += _cost_in_nodes(node.input, node.output, node.attribute)
                if _function_key(node) in self._functions:
                    inner_size, inner_depth = self._measure_call(
                        _function_key(node), (*callers, key)
                    )
                    size += inner_size - 1
                    depth = max(depth, 1 + inner_depth)
            self._call_sizes[key] = size, depth
        if key not in self._call_sizes or self._call_sizes[key][1] > _DEEPEST_CALL:
            raise TooLarge(f"the model's functions nest deeper than the limit of {_DEEPEST_CALL}")
        return self._call_sizes[key]

    def _expand(self, nodes: Iterable[onnx.NodeProto], scope: _Scope) -> Iterator[FlatNode]:
        """Yield flat nodes for `nodes`, with calls inlined and bodies flattened."""
        for number, node in enumerate(nodes):
            is_standard = node.domain in STANDARD_DOMAINS
            op = node.op_type if is_standard else f"{node.domain}.{node.op_type}"
            if node.name:
                label = f"{op} node {node.name!r}"
            else:
                label = f"{op} node number {number}{scope.place}"
            self.scopes[label] = scope_of(node)
            inputs = [scope.rename(name) for name in node.input]
            outputs = [scope.rename(name) for name in node.output]
            attributes = self._bind_attributes(node, scope.attributes)
            flat = FlatNode(op, label, scope.opset, inputs, outputs, attributes)
            if function := self._functions.get(_function_key(node)):
                yield from self._expand_call(flat, function, scope)
                continue
            bodies = {
                attribute.name: self._flatten_body(attribute.g, scope, attribute.name)
                for attribute in node.attribute
                if attribute.HasField("g")
            }
            captured = dict.fromkeys(name for body in bodies.values() for name in body.captured)
            self._meter.charge(_NAME_BYTES * len(captured))
            yield flat._replace(bodies=bodies, captured=list(captured)) if bodies else flat

    def _expand_call(
        self, node: FlatNode, function: onnx.FunctionProto, outer: _Scope
    ) -> Iterator[FlatNode]:
        """Yield a function's nodes, bound to the tensors and attributes of the calling `node`."""
        if len(node.inputs) > len(function.input) or len(node.outputs) > len(function.output):
            raise InvalidParameter(f"{node.label} has more inputs or outputs than its function")
        self._meter.charge(function.ByteSize())
        opset = standard_opset(function.opset_import, node.opset)
        call = next(self._serial_numbers)
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        attributes = defaults | dict(node.attributes)
        names = dict.fromkeys(["", *function.input], "")
        names.update(zip(function.input, node.inputs, strict=False))
        for formal, actual in zip(function.output, node.outputs, strict=False):
            # An output that is also an input, or is listed twice, already has another name.
            if actual and names.setdefault(formal, actual) != actual:
                yield FlatNode("Identity", node.label, opset, [names[formal]], [actual], {})

        def rename(name: str) -> str:
            return names.get(name, f"{name} in call {call}")

        place = f" of function {function.name!r}"
        yield from self._expand(
            function.node, _Scope(opset, rename, attributes, place, outer.depth)
        )

    def _flatten_body(self, graph: onnx.GraphProto, outer: _Scope, attribute: str) -> FlatGraph:
        """Flatten the subgraph in an attribute, and rename the tensors that it defines."""
        if outer.depth >= _DEEPEST_BODY:
            raise TooLarge(f"branches and loops nest deeper than the limit of {_DEEPEST_BODY}")
        local = {tensor.name for tensor in (*graph.input, *graph.initializer)}
        local.update(name for node in graph.node for name in node.output if name)
        body = next(self._serial_numbers)

        def rename(name: str) -> str:
            return f"{name} in body {body}" if name in local else outer.rename(name)

        scope = outer._replace(rename=rename, place=f" of {attribute}", depth=outer.depth + 1)
        initializers = {rename(tensor.name): tensor for tensor in graph.initializer}
        inputs = [name for info in graph.input if (name := rename(info.name)) not in initializers]
        outputs = [(rename(info.name), info) for info in graph.output]
        return FlatGraph(inputs, outputs, initializers, list(self._expand(graph.node, scope)))

    def _bind_attributes(self, node: onnx.NodeProto, call_attributes: _Attributes) -> _Attributes:
        """Return a node's attributes, with those that refer to the enclosing call's resolved.

        An attribute is left out if the call does not have the one that it refers to.
        """
        bound = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                bound[attribute.name] = attribute
            elif attribute.ref_attr_name in call_attributes:
                bound[attribute.name] = value = call_attributes[attribute.ref_attr_name]
                self._meter.charge(value.ByteSize())
        return bound


def _with_bodies(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield the nodes, each followed by all the nodes within its subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_bodies(attribute.g.node)


def _function_key(node: onnx.NodeProto) -> _FunctionKey:
    return node.domain, node.op_type, node.overload


def _cost_in_nodes(*fields: Sequence[object]) -> int:
    """Return how many nodes to charge for one that has these inputs, outputs and attributes."""
    return 1 + sum(map(len, fields)) // _FIELDS_PER_NODE
