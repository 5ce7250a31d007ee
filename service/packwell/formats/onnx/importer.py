"""Translates a parsed ONNX model into the IR, and lists everything in it that is not supported."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import onnx
from onnx import helper

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.formats.onnx.functions import Expander, FlatGraph, FlatNode, standard_opset
from packwell.formats.onnx.model_file import ModelFile
from packwell.formats.onnx.refusals import Refusals
from packwell.formats.onnx.schemas import FIRST_OPSET, element_type, operator_schema
from packwell.formats.onnx.translations import TRANSLATIONS
from packwell.formats.onnx.translator import Translator
from packwell.formats.onnx.vendor_schemas import DOMAIN, vendor_schema
from packwell.graph.ir import FLOAT32, Graph, Node, Port, Value, pointwise
from packwell.operators.parameters import error_context
from packwell_kernels.datatypes import BFLOAT16

_LATEST_OPSET = onnx.defs.onnx_opset_version()
_FIRST_WITH_DEFAULTS = 4  # Before this IR version, every initializer had to be listed as an input.


class Importer:
    """Imports a file when constructed. `graph` is complete only if `unsupported` is empty.

    An initializer that is also an input is among `defaults`: a constant, unless it is `overridden`.
    """

    def __init__(self, file: ModelFile, overridden: Collection[str] = ()) -> None:
        self._file, model = file, file.proto
        self._values: dict[str, Value | None] = {}  # None: made by something unsupported
        self._nodes: list[Node] = []
        self._refusals = Refusals()
        self._expander = Expander(model, file.meter)
        self.declared = {info.name: info for info in (*model.graph.value_info, *model.graph.input)}
        self.constants: dict[str, Value] = {}  # by name, in the order of first use
        self.constant_names: dict[tuple[str, Value], str] = {}  # as the node of each label has them
        self.scopes = self._expander.scopes
        self.tensor_names: dict[Value, str] = {}  # of initializers that a fine-tune may replace

        nodes = self._expander.flat_nodes()
        self.opset = standard_opset(model.opset_import)
        for opset in sorted({node.opset for node in nodes} or {self.opset}):
            if not FIRST_OPSET <= opset <= _LATEST_OPSET:
                reason = f"opset {opset} is not supported, only {FIRST_OPSET} to {_LATEST_OPSET}"
                self._refusals.add("opset", "the model", reason)
        for tensor in model.graph.initializer:
            if tensor.name not in overridden:
                self._add_initializer(tensor.name, tensor)
        for sparse in model.graph.sparse_initializer:
            self._values[name := sparse.values.name] = None
            self._refusals.add("initializer", f"initializer {name!r}", "it must not be sparse")
        self.defaults = [
            Port(info.name, Value(value.stored_dtype), _declared_shape(info))
            for info in model.graph.input
            if model.ir_version >= _FIRST_WITH_DEFAULTS and (value := self._values.get(info.name))
        ]
        given = [info for info in model.graph.input if info.name not in self._values]
        inputs = [port for info in given if (port := self._input(info))]
        for node in _in_order(nodes, set(self._values)):
            self._translate(node)
        listed = {info.name: info for info in model.graph.output}  # Some list an output twice.
        outputs = [port for info in listed.values() if (port := self._output(info, info.name))]
        for port in outputs:
            if port.value.element:
                self._refusals.add("output", f"output {port.name!r}", "only tensors are supported")
            elif _is_bfloat16(listed[port.name]) and port.value.dtype == FLOAT32:
                computed, port.value = port.value, Value(BFLOAT16.numpy)
                self._nodes.append(
                    pointwise("cast", [computed], port.value, f"output {port.name!r}")
                )
        self.graph = Graph(
            inputs, [port for port in outputs if not port.value.element], self._nodes
        )
        self.graph.prune()
        self.unsupported = self._refusals.lines()

    def whole_graph(self) -> Graph:
        """Return the graph, or raise an error that lists all that is unsupported."""
        if self.unsupported:
            listed = "".join(f"\n- {refusal}" for refusal in self.unsupported)
            raise UnsupportedParameter(f"the model needs what packwell does not support:{listed}")
        if not self.graph.outputs:
            raise InvalidParameter("the model has no outputs")
        return self.graph

    @contextmanager
    def _collecting(self, subject: str, label: str) -> Iterator[None]:
        """Note what the block refuses as unsupported, so that the import can go on."""
        with error_context(label):
            try:
                yield
            except UnsupportedParameter as error:
                self._refusals.add(subject, label, str(error))
            except InvalidParameter:
                if not self._refusals:  # which may be the cause, and is the better message
                    raise

    def _define(self, name: str) -> None:
        if not isinstance(name, str):  # protobuf gives bytes for what it cannot decode
            raise InvalidParameter(f"the tensor name {name!r} is not UTF-8")
        if name in self._values:
            raise InvalidParameter(f"the model defines the tensor {name!r} twice")
        self._values[name] = None

    def _add_initializer(self, name: str, tensor: onnx.TensorProto) -> None:
        self._define(name)
        with self._collecting("initializer", f"initializer {tensor.name!r}"):
            dtype = element_type(tensor.data_type)
            array = self._file.array(tensor, self._file.raw_data.get(name))
            self._values[name] = value = (
                Value.of(array) if array.dtype == dtype else Value.widened(array)
            )
            if (stored_name := self._file.name_of(array)) is not None:
                self.tensor_names[value] = stored_name

    def _input(self, info: onnx.ValueInfoProto) -> Port | None:
        self._define(info.name)
        with self._collecting("input", f"input {info.name!r}"):
            if not info.type.HasField("tensor_type"):
                raise UnsupportedParameter("only tensors are supported")
            shape = _declared_shape(info)
            dtype = element_type(info.type.tensor_type.elem_type)
            value = self._values[info.name] = Value(dtype, None if shape is None else len(shape))
            if _is_bfloat16(info):
                given = Value(BFLOAT16.numpy, value.rank)
                self._nodes.append(pointwise("cast", [given], value, f"input {info.name!r}"))
                return Port(info.name, given, shape)
            return Port(info.name, value, shape)
        return None

    def _output(self, info: onnx.ValueInfoProto, name: str) -> Port | None:
        if name not in self._values:
            raise InvalidParameter(f"nothing in the model makes its output {info.name!r}")
        value = self._values[name]
        return Port(info.name, value, _declared_shape(info)) if value else None

    def _translate(self, node: FlatNode) -> None:
        """Add a node by its translation, or else by its standard definition as a function."""
        for name in filter(None, node.outputs):
            self._define(name)
        inputs = [self._values[name] if name else None for name in node.inputs]
        for name, value in zip(node.inputs, inputs, strict=True):
            if value and value.is_constant:
                self.constants.setdefault(name, value)
                self.constant_names[node.label, value] = name
        parts: list[FlatNode] = []
        with self._collecting(node.op, node.label):
            op, opset = _known_name(node), min(max(node.opset, FIRST_OPSET), _LATEST_OPSET)
            is_vendors = op.startswith(DOMAIN) and op in TRANSLATIONS
            schema = vendor_schema(op) if is_vendors else operator_schema(op, opset)
            if op not in TRANSLATIONS and not schema.is_function:
                raise UnsupportedParameter("the operator is not supported")
            attributes = schema.attributes(node.attributes, self._file)
            if any(name and not self._values[name] for name in (*node.inputs, *node.captured)):
                return
            while is_vendors and inputs and inputs[-1] is None:
                inputs.pop()
            schema.check_inputs(inputs)
            if op in TRANSLATIONS:
                self._apply(node._replace(op=op, opset=opset), inputs, attributes)
            else:
                types = list(map(self._type, node.inputs))
                parts = self._expander.standard_function(
                    node, operator_schema(op, opset).schema, types
                )
        for name in filter(None, node.outputs) if parts else ():
            del self._values[name]
        for part in _in_order(parts, set(node.inputs)):
            self._translate(part)

    def _apply(
        self, node: FlatNode, inputs: Sequence[Value | None], attributes: dict[str, Any]
    ) -> None:
        """Call a node's translation, and name the values that it makes."""
        outer = {n: v for n in node.captured if (v := self._values[n]) and not v.is_constant}
        translator = Translator(
            TRANSLATIONS, node.label, node.opset, node.outputs, [*outer.values()]
        )
        attributes |= {name: partial(self._body, body, outer) for name, body in node.bodies.items()}
        if any(isinstance(each, onnx.GraphProto) for each in attributes.values()):
            raise UnsupportedParameter("a body must not be passed as a function's attribute")
        made = TRANSLATIONS[node.op](translator, *inputs, **attributes)
        outputs = [made] if isinstance(made, Value) else made
        if any(node.outputs[len(outputs) :]):
            raise UnsupportedParameter("the outputs that training uses are not supported")
        self._nodes += translator.nodes
        self._values.update((n, v) for n, v in zip(node.outputs, outputs, strict=False) if n)

    def _type(self, name: str) -> onnx.TypeProto:
        """Return a tensor's type, with what the file says of its shape."""
        if not (value := self._values.get(name)):
            return onnx.TypeProto()
        shape = _declared_shape(self.declared[name]) if name in self.declared else None
        shape = value.shape if value.is_constant else shape
        sizes = None if shape is None else [None if size < 0 else size for size in shape]
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), sizes)

    def _body(self, flat: FlatGraph, outer: Mapping[str, Value], given: Sequence[Value]) -> Graph:
        """Import a body whose own inputs are typed like `given`. The `outer` values follow them."""
        if len(flat.inputs) != len(given):
            raise InvalidParameter(f"its body has {len(flat.inputs)} inputs, and gets {len(given)}")
        named = [*zip(flat.inputs, given, strict=True), *outer.items()]
        inputs = [Port(name, value.blank(), None) for name, value in named]
        self._values.update((port.name, port.value) for port in inputs)
        around, self._nodes = self._nodes, []
        try:
            for name, tensor in flat.initializers.items():
                self._add_initializer(name, tensor)
            for node in _in_order(flat.nodes, {*flat.captured, *flat.inputs, *flat.initializers}):
                self._translate(node)
            outputs = [self._output(info, name) for name, info in flat.outputs]
            body = Graph(inputs, list(filter(None, outputs)), self._nodes)
        finally:
            self._nodes = around
            self._values.update(outer)
        if len(body.outputs) < len(outputs):
            raise InvalidParameter("its body needs what is not supported")
        body.prune()
        return body


def _known_name(node: FlatNode) -> str:
    """Return the name of a node's operator in the table of translations.

    ONNX Runtime's optimizer writes two operators of its own into the standard domain.
    """
    is_early = node.op == "LayerNormalization" and node.opset < 17
    if is_early or node.op == "SimplifiedLayerNormalization":
        return f"{DOMAIN}{node.op}"
    return str(node.op)  # protobuf gives bytes for a name that is not UTF-8.


def _is_bfloat16(info: onnx.ValueInfoProto) -> bool:
    return info.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16


def _declared_shape(info: onnx.ValueInfoProto) -> tuple[int, ...] | None:
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(max(d.dim_value, -1) if d.HasField("dim_value") else -1 for d in tensor.shape.dim)


def _in_order(nodes: Sequence[FlatNode], made: set[str]) -> Iterator[FlatNode]:
    """Yield the nodes in topological order, keeping the file's order where it can."""
    waiting: dict[str, list[tuple[FlatNode, Iterator[str]]]] = defaultdict(list)
    for first in nodes:
        ready: list[tuple[FlatNode, Iterator[str]]] = [(first, chain(first.inputs, first.captured))]
        while ready:
            node, unchecked = ready.pop()
            if missing := next((name for name in unchecked if name and name not in made), None):
                waiting[missing].append((node, unchecked))
                continue
            yield node
            for name in node.outputs:
                made.add(name)
                ready += waiting.pop(name, [])
    if waiting:
        raise InvalidParameter(f"the tensor {next(iter(waiting))!r} is used, but never made before")
