"""The table of the operations that a region can hold, and what passes and plans may ask of a node.

Stored graphs hold these names and their attributes, so the table may grow but never change. The
operations that it lacks are control flow and those whose output sizes depend on data.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from packwell.graph.ir import Graph, Node, Value
from packwell.graph.operations.array_functions import EXACT_FUNCTIONS
from packwell_kernels.elementwise import VECTOR_FUNCTIONS

_Types = Collection[str] | None

_NONE: tuple[str, ...] = ()
_FLOATS = ("float32", "float16")
_SMALL = (*_FLOATS, "int8", "uint8")
_PRODUCTS = (*_FLOATS, "int32")
_INTEGER_FUNCTIONS = {"cast", "neg", "abs", "add", "sub", "mul", "div", "min", "max", "relu"}
_INTEGER_FUNCTIONS |= {"clamp", "prelu", "equal", "less", "where"}


@dataclass(frozen=True)
class Operation:
    """Holds an operation's properties. A function in place of one takes the node's attributes."""

    planned: Collection[int] | Callable[[Mapping[str, Any]], Collection[int]] = ()
    """The positions of the inputs whose values a plan reads."""
    kernel_types: _Types | Callable[[Mapping[str, Any]], _Types] = None
    """The types of the first input for which there are kernels. None stands for all types."""
    is_foldable: bool = True
    """Whether NumPy can compute it ahead of the run, with the same bits on every CPU."""


def _attention_shapes(attributes: Mapping[str, Any]) -> list[int]:
    """Return the positions of the reshapes' operands, which follow queries, keys and values."""
    reshapes = (stage for stage in attributes["stages"] if stage["kind"] == "reshape")
    return [3 + stage["operands"][0] for stage in reshapes]


def _scatter_types(attributes: Mapping[str, Any]) -> _Types:
    return None if attributes.get("reduction", "none") == "none" else _NONE


def _reduce_types(attributes: Mapping[str, Any]) -> _Types:
    return (*_SMALL, "bool") if attributes["function"] in ("min", "max") else _SMALL


def _resize_types(attributes: Mapping[str, Any]) -> _Types:
    return None if attributes.get("mode", "nearest") == "nearest" else _SMALL


_numpy_only = partial(Operation, kernel_types=_NONE, is_foldable=False)

OPERATIONS = {
    "Accumulate": _numpy_only(),
    "AdapterShift": Operation(is_foldable=False),
    "ArgExtreme": Operation(kernel_types=(*_SMALL, "int16", "uint16")),
    "Attention": Operation(planned=_attention_shapes, is_foldable=False),
    "AveragePool": Operation(kernel_types=_FLOATS, is_foldable=False),
    "BatchNormalization": Operation(kernel_types=_FLOATS),
    "BitCast": Operation(),
    "Col2Im": _numpy_only(planned=[1, 2]),
    "Concat": Operation(),
    "Conv": Operation(kernel_types=_FLOATS, is_foldable=False),
    "ConvInteger": Operation(is_foldable=False),
    "ConvTranspose": Operation(kernel_types=_FLOATS, is_foldable=False),
    "DFT": _numpy_only(planned=[1, 2]),
    "DeformableTaps": Operation(kernel_types=_FLOATS, is_foldable=False),
    "DepthToSpace": Operation(),
    "Dequantize": Operation(),
    "Det": _numpy_only(),
    "DynamicQuantize": Operation(is_foldable=False),
    "Einsum": Operation(kernel_types=_FLOATS, is_foldable=False),
    "Expand": Operation(planned=[1]),
    "Flatten": Operation(),
    "Frames": Operation(planned=[1, 2]),
    "Gather": Operation(),
    "GatherElements": Operation(),
    "GatherND": Operation(),
    "GlobalPool": Operation(kernel_types=_FLOATS),
    "GridSample": Operation(kernel_types=_FLOATS, is_foldable=False),
    "GroupNormalization": Operation(kernel_types=_FLOATS),
    "InstanceNormalization": Operation(kernel_types=_FLOATS),
    "KeyMask": Operation(is_foldable=False),
    "Layer": Operation(is_foldable=False),
    "LayerNormalization": Operation(kernel_types=_FLOATS),
    "Map": Operation(),
    "MatMul": Operation(kernel_types=_PRODUCTS, is_foldable=False),
    "MatMulInteger": Operation(is_foldable=False),
    "MaxPool": Operation(kernel_types=_SMALL, is_foldable=False),
    "MaxUnpool": Operation(planned=[2], is_foldable=False),
    "MelWeightMatrix": _numpy_only(planned=[0, 1, 2]),
    "MergeHeads": Operation(),
    "MoveAxis": Operation(),
    "Multinomial": _numpy_only(),
    "Pad": Operation(planned=[1, 2, 3]),
    "PadMask": Operation(),
    "Quantize": Operation(kernel_types=_FLOATS),
    "RMSNormalization": Operation(kernel_types=_FLOATS),
    "RaggedAttention": Operation(is_foldable=False),
    "Random": _numpy_only(planned=[0]),
    "Range": Operation(planned=[0, 1, 2]),
    "Reduce": Operation(planned=[1], kernel_types=_reduce_types),
    "ReduceSegments": Operation(is_foldable=False),
    "RepeatHeads": Operation(),
    "Reshape": Operation(planned=[1]),
    "Resize": Operation(planned=[1, 2, 3], kernel_types=_resize_types),
    "RowMap": Operation(is_foldable=False),
    "ScatterElements": Operation(kernel_types=_scatter_types),
    "ScatterND": Operation(kernel_types=_scatter_types),
    "Shape": Operation(),
    "Slice": Operation(planned=[1, 2, 3, 4]),
    "Softmax": Operation(kernel_types=_FLOATS, is_foldable=False),
    "SpaceToDepth": Operation(),
    "Split": Operation(planned=[1]),
    "SplitHeads": Operation(),
    "Squeeze": Operation(planned=[1]),
    "Tile": Operation(planned=[1]),
    "Transpose": Operation(),
    "Unsqueeze": Operation(planned=[1]),
}


def is_foldable(node: Node) -> bool:
    """Return whether the node may be computed ahead of the run, given the values of its inputs."""
    if node.op == "Map":
        return all(name in EXACT_FUNCTIONS for name, *_ in node.attributes["formula"])
    return node.op in OPERATIONS and OPERATIONS[node.op].is_foldable


def planned_inputs(node: Node) -> list[Value]:
    """Return the inputs whose values the node's plan reads: shapes, axes, scales and conditions."""
    if node.op == "If":
        return node.operands[:1]
    if node.op not in OPERATIONS:
        return []
    planned = OPERATIONS[node.op].planned
    positions = planned(node.attributes) if callable(planned) else planned
    return list(filter(None, map(node.input, positions)))


def values_needed_to_plan(graph: Graph, outputs: Iterable[Value] = ()) -> set[Value]:
    """Return the planned inputs of all nodes, and `outputs`, with all that they are computed from.

    The search stops at a Shape node, which does not read the values of its input.
    """
    needed = set(outputs)
    for node in reversed(graph.nodes):
        needed.update(planned_inputs(node))
        for body in node.bodies.values():
            results = zip(body.outputs, node.outputs, strict=False)
            needed_results = (port.value for port, outer in results if outer in needed)
            needed |= values_needed_to_plan(body, needed_results)
            arguments = zip(body.inputs[::-1], node.operands[::-1], strict=False)
            needed.update(outer for port, outer in arguments if port.value in needed)
        if node.op != "Shape" and not node.bodies and needed.intersection(node.outputs):
            needed.update(node.operands)
    return needed


def lacks_kernel(node: Node) -> bool:
    """Return whether a run computes the node in NumPy, which is called the rare path."""
    if node.op not in OPERATIONS:
        return not node.bodies
    if node.op == "Map":
        return _formula_lacks_kernel(node)
    types = OPERATIONS[node.op].kernel_types
    if callable(types):
        types = types(node.attributes)
    if types is None:
        return False
    dtypes = [value.dtype for value in (*node.operands, node.output)]
    return dtypes[0].name not in types or "float64" in dtypes


def _formula_lacks_kernel(node: Node) -> bool:
    dtypes = [value.dtype for value in (*node.operands, node.output)]
    if node.function == "cast" and {dtype.name for dtype in dtypes} == {"float32", "float64"}:
        return False
    # Kernels compute in f32 and int64, which cannot hold the widest types.
    if any(dtype.name in ("float64", "uint64") for dtype in dtypes):
        return True
    functions = {name for name, *_ in node.attributes["formula"]}
    is_integer_power = node.function == "pow" and dtypes[0].kind != "f"
    if is_integer_power or all(dtype.kind != "f" for dtype in dtypes):
        return not functions <= _INTEGER_FUNCTIONS
    return not functions <= VECTOR_FUNCTIONS.keys()
