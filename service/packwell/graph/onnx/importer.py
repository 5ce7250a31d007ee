"""Translates a parsed ONNX model into the IR, and lists everything in it that is not supported."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain

import numpy as np
import onnx

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.graph.ir import Graph, Node, Port, Value
from packwell.graph.lowering.operations import unsupported_nodes
from packwell.graph.onnx.functions import FlatGraph, FlatNode, flat_nodes, standard_opset
from packwell.graph.onnx.model_file import ModelFile
from packwell.graph.onnx.schemas import FIRST_OPSET, element_type, operator_schema
from packwell.graph.onnx.translations import TRANSLATIONS, Translator
from packwell.operators.parameters import error_context

_LATEST_OPSET = onnx.defs.onnx_opset_version()


class Importer:
    """Imports a file when constructed. `graph` is complete only if `unsupported` is empty."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self._values: dict[str, Value | None] = {}  # None: made by something unsupported
        self._nodes: list[Node] = []
        self.unsupported: list[str] = []
        self.constants: dict[str, Value] = {}  # by name, in the order of first use

        model, nodes = file.proto, flat_nodes(file.proto, file.meter)
        self.opset = standard_opset(model.opset_import)
        for opset in sorted({node.opset for node in nodes} or {self.opset}):
            if not FIRST_OPSET <= opset <= _LATEST_OPSET:
                self.unsupported.append(
                    f"opset {opset} is not supported: convert the model to one from "
                    f"{FIRST_OPSET} to {_LATEST_OPSET}, with onnx.version_converter"
                )
        for tensor in model.graph.initializer:
            self._add_initializer(tensor.name, tensor)
        for sparse in model.graph.sparse_initializer:
            self._values[sparse.values.name] = None
            self.unsupported.append(f"initializer {sparse.values.name!r}: it must not be sparse")
        # An initializer that is also listed as an input is a constant.
        given = [info for info in model.graph.input if info.name not in self._values]
        inputs = [port for info in given if (port := self._input(info))]
        for node in _in_order(nodes, set(self._values)):
            self._translate(node)
        listed = {info.name: info for info in model.graph.output}  # Some list an output twice.
        outputs = [port for info in listed.values() if (port := self._output(info, info.name))]
        self.graph = Graph(inputs, outputs, self._nodes)
        self.unsupported += unsupported_nodes(self.graph)
        self.graph.prune()

    def whole_graph(self) -> Graph:
        if self.unsupported:
            listed = "".join(f"\n- {refusal}" for refusal in self.unsupported)
            raise UnsupportedParameter(f"the model needs what packwell does not support:{listed}")
        if not self.graph.outputs:
            raise InvalidParameter("the model has no outputs")
        return self.graph

    @contextmanager
    def _collecting(self, label: str) -> Iterator[None]:
        try:
            with error_context(label):
                yield
        except UnsupportedParameter as error:
            self.unsupported.append(str(error))
        except InvalidParameter:
            if not self.unsupported:  # which may be the cause, and is the better message
                raise

    def _define(self, name: str) -> None:
        if not isinstance(name, str):  # protobuf gives bytes for what it cannot decode
            raise InvalidParameter(f"the tensor name {name!r} is not UTF-8")
        if name in self._values:
            raise InvalidParameter(f"the model defines the tensor {name!r} twice")
        self._values[name] = None

    def _add_initializer(self, name: str, tensor: onnx.TensorProto) -> None:
        self._define(name)
        with self._collecting(f"initializer {tensor.name!r}"):
            element_type(tensor.data_type)
            array = self._file.array(tensor, self._file.raw_data.get(name))
            self._values[name] = Value.of(array)

    def _input(self, info: onnx.ValueInfoProto) -> Port | None:
        self._define(info.name)
        with self._collecting(f"input {info.name!r}"):
            if not info.type.HasField("tensor_type"):
                raise UnsupportedParameter("only tensors are supported")
            shape = _declared_shape(info)
            dtype = element_type(info.type.tensor_type.elem_type)
            value = self._values[info.name] = Value(dtype, None if shape is None else len(shape))
            return Port(info.name, value, shape)
        return None

    def _output(self, info: onnx.ValueInfoProto, name: str) -> Port | None:
        if name not in self._values:
            raise InvalidParameter(f"nothing in the model makes its output {info.name!r}")
        value = self._values[name]
        return Port(info.name, value, _declared_shape(info)) if value else None

    def _translate(self, node: FlatNode) -> None:
        op, label = node.op, node.label
        for name in filter(None, node.outputs):
            self._define(name)
        inputs = [self._values[name] if name else None for name in node.inputs]
        for name, value in zip(node.inputs, inputs, strict=True):
            if value and value.data is not None:
                self.constants.setdefault(name, value)
        with self._collecting(label):
            opset = min(max(node.opset, FIRST_OPSET), _LATEST_OPSET)
            schema = operator_schema(op, opset)
            attributes = schema.attributes(node.attributes, self._file)
            if any(name and not self._values[name] for name in (*node.inputs, *node.captured)):
                return
            schema.check_inputs(inputs)
            translator = Translator(label, opset, node.outputs)
            outer = {
                name: v for name in node.captured if (v := self._values[name]) and v.data is None
            }
            translator.captured = list(outer.values())
            attributes |= {n: partial(self._body, b, outer) for n, b in node.bodies.items()}
            if any(isinstance(each, onnx.GraphProto) for each in attributes.values()):
                raise UnsupportedParameter("a body must not be passed as a function's attribute")
            made = TRANSLATIONS[op](translator, *inputs, **attributes)
            outputs = [made] if isinstance(made, Value) else made
            if extra := [name for name in node.outputs[len(outputs) :] if name]:
                raise UnsupportedParameter(
                    f"the outputs {extra}, which training uses, are not supported"
                )
            self._nodes += translator.nodes
            self._values.update((n, v) for n, v in zip(node.outputs, outputs, strict=False) if n)

    def _body(
        self, flat: FlatGraph, outer: Mapping[str, Value], dtypes: Sequence[np.dtype]
    ) -> Graph:
        """Import a body whose own inputs have these types. The `outer` values follow them."""
        if len(flat.inputs) != len(dtypes):
            raise InvalidParameter(
                f"its body has {len(flat.inputs)} inputs, and gets {len(dtypes)}"
            )
        types = [*zip(flat.inputs, dtypes, strict=True), *((n, v.dtype) for n, v in outer.items())]
        inputs = [Port(name, Value(dtype), None) for name, dtype in types]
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
        self.unsupported += unsupported_nodes(body)
        body.prune()
        return body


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
