"""The table of the IR's operations. Each is a function of a builder, its inputs and its attributes.

Their names and attributes are stored in blueprints, so they may be added to but never changed.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from packwell.graph.ir import Graph, Node, Value
from packwell.graph.lowering import arithmetic, filters, movement, pooling, resize, shapes
from packwell.graph.lowering.builder import Builder
from packwell.graph.lowering.constant_folder import ARRAY_FUNCTIONS
from packwell.graph.lowering.views import View
from packwell.operators.parameters import error_context

_FLOATS = ("float32", "float16")
_KERNEL_TYPES = (*_FLOATS, "int8", "uint8")
_COUNTS = ("int32", "int64")  # NumPy reduces them, which is how lengths come from masks
_INTEGER_FUNCTIONS = {"cast", "neg", "abs", "add", "sub", "mul", "div", "min", "max", "relu"}
_INTEGER_FUNCTIONS |= {"clamp", "prelu", "equal", "less", "where"}


@dataclass(frozen=True)
class Operation:
    lower: Callable[..., View | Sequence[View]]
    planned: Collection[int] = ()  # the inputs whose values a plan depends on
    types: Collection[str] | None = None  # of the first input, when it runs as a kernel
    folds: bool = True  # it needs only the primitives that numpy can run


OPERATIONS = {
    "ArgExtreme": Operation(arithmetic.arg_extreme, types=(*_KERNEL_TYPES, "int16", "uint16")),
    "AveragePool": Operation(pooling.average_pool, types=_FLOATS, folds=False),
    "BatchNormalization": Operation(arithmetic.batch_normalization, types=_FLOATS),
    "Concat": Operation(movement.concat),
    "Conv": Operation(
        partial(filters.filter_with_runtime_weights, transposed=False), types=_FLOATS, folds=False
    ),
    "ConvTranspose": Operation(
        partial(filters.filter_with_runtime_weights, transposed=True), types=_FLOATS, folds=False
    ),
    "DepthToSpace": Operation(movement.depth_to_space),
    "Dequantize": Operation(partial(arithmetic.convert, arithmetic.dequantization)),
    "Expand": Operation(shapes.expand, planned=[1]),
    "Flatten": Operation(shapes.flatten),
    "Gather": Operation(movement.gather),
    "GlobalPool": Operation(arithmetic.global_pool, types=_FLOATS),
    "InstanceNormalization": Operation(arithmetic.instance_normalization, types=_FLOATS),
    "Layer": Operation(filters.cached_layer, folds=False),
    "LayerNormalization": Operation(arithmetic.layer_normalization, types=_FLOATS),
    "Map": Operation(arithmetic.map_),
    "MatMul": Operation(filters.matrix_product, types=_FLOATS, folds=False),
    "MaxPool": Operation(pooling.max_pool, types=_KERNEL_TYPES, folds=False),
    "MaxUnpool": Operation(pooling.max_unpool, planned=[2], folds=False),
    "Pad": Operation(movement.pad, planned=[1, 2, 3]),
    "Quantize": Operation(partial(arithmetic.convert, arithmetic.quantization), types=_FLOATS),
    "Range": Operation(shapes.range_, planned=[0, 1, 2]),
    "Reduce": Operation(arithmetic.reduce, planned=[1], types=_KERNEL_TYPES),
    "Reshape": Operation(shapes.reshape, planned=[1]),
    "Resize": Operation(resize.resize, planned=[1, 2]),
    "Shape": Operation(shapes.shape),
    "Slice": Operation(shapes.slice_, planned=[1, 2, 3, 4]),
    "Softmax": Operation(arithmetic.softmax, types=_FLOATS, folds=False),
    "SpaceToDepth": Operation(movement.space_to_depth),
    "Split": Operation(shapes.split, planned=[1]),
    "Squeeze": Operation(shapes.squeeze, planned=[1]),
    "Tile": Operation(movement.tile, planned=[1]),
    "Transpose": Operation(shapes.transpose),
    "Unsqueeze": Operation(shapes.unsqueeze, planned=[1]),
}


CONTROL_FLOW = ("If", "Loop", "Scan")
BETWEEN_REGIONS = (*CONTROL_FLOW, "Compress", "NonMaxSuppression", "NonZero", "TopK")
"""The operations that are never lowered. Python runs them, on the results of a region."""


def lower(builder: Builder, node: Node, inputs: Sequence[View | None]) -> Sequence[View]:
    with error_context(node.label):
        made = OPERATIONS[node.op].lower(builder, *inputs, **node.attributes)
    return [made] if isinstance(made, View) else made


def folds(node: Node) -> bool:
    """Whether numpy can compute the node, given the values of its inputs."""
    if node.op == "Map":
        return all(name in ARRAY_FUNCTIONS for name, *_ in node.attributes["formula"])
    return node.op not in BETWEEN_REGIONS and OPERATIONS[node.op].folds


def planned_inputs(node: Node) -> list[Value]:
    """The inputs whose values the node's plan depends on: shapes, axes and scales."""
    positions = () if node.op in BETWEEN_REGIONS else OPERATIONS[node.op].planned
    return list(filter(None, map(node.input, positions)))


def planning_values(graph: Graph, also: Iterable[Value] = ()) -> set[Value]:
    """The planned inputs of all nodes, and `also`, with what they are computed from."""
    needed = set(also)
    for node in reversed(graph.nodes):
        needed.update(planned_inputs(node))
        if node.op != "Shape" and needed.intersection(node.outputs):
            needed.update(node.operands)
    return needed


def unsupported_nodes(graph: Graph) -> list[str]:
    """Explain each node that is well formed, but has no kernel and is no shape arithmetic."""
    needed = planning_values(graph)
    known = needed.intersection(port.value for port in graph.inputs)
    reasons = []
    for node in graph.nodes:
        foldable = folds(node) and all(v in known or v.data is not None for v in node.operands)
        counts = node.op in ("Reduce", "ArgExtreme") and node.operands[0].dtype.name in _COUNTS
        if foldable or node.op == "Shape":
            known.update(node.outputs)
        elif (refused := type_without_kernel(node)) and not (
            counts or (folds(node) and needed.intersection(node.outputs))
        ):
            reasons.append(f"{node.label}: the element type {refused} is not supported")
    return list(dict.fromkeys(reasons))


def type_without_kernel(node: Node) -> str | None:
    if node.op in BETWEEN_REGIONS:
        return None
    first = node.operands[0].dtype
    allowed = OPERATIONS[node.op].types
    if node.op == "Resize" and node.attributes.get("mode") == "linear":
        allowed = _KERNEL_TYPES
    if node.op != "Map":
        return None if allowed is None or first.name in allowed else first.name
    dtypes = [value.dtype for value in (*node.operands, node.output)]
    if node.function == "cast" and all(dtype.kind == "f" for dtype in dtypes):
        return None
    names = {name for name, *_ in node.attributes["formula"]}
    if node.output.dtype.kind != "f" and not names <= _INTEGER_FUNCTIONS:
        return node.output.dtype.name
    # Kernels compute in f32 and int64, which cannot hold these.
    return next((dtype.name for dtype in dtypes if dtype.name in ("float64", "uint64")), None)
