"""The table of the IR's operations. Each is a function of a builder, its inputs and its attributes.

Their names and attributes are stored in blueprints, so they may be added to but never changed.
Those that are not here are run by `plan`: control flow, and what has a size that depends on data.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from packwell.graph.ir import Graph, Node, Value
from packwell.graph.lowering.builder import Builder
from packwell.graph.lowering.numpy.rare_path import RarePath
from packwell.graph.lowering.ops import (
    arithmetic,
    attention,
    heads,
    indexing,
    movement,
    normalization,
    products,
    quantization,
    row_map,
    shapes,
)
from packwell.graph.lowering.ops.images import convolution, layers, pooling, resize, sampling
from packwell.graph.lowering.ops.rare import cumulative, matrices, random, signal
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import View
from packwell.graph.operations.array_functions import EXACT_FUNCTIONS
from packwell.operators.parameters import error_context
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
    lower: Callable[..., View | Sequence[View]]
    planned: Collection[int] | Callable[[Mapping[str, Any]], Collection[int]] = ()
    """The inputs whose values a plan depends on, by attributes if need be."""
    types: _Types | Callable[[Mapping[str, Any]], _Types] = None
    """Those of the first input that kernels compute, by attributes if need be. None is all."""
    folds: bool = True  # NumPy gives it the same bits on every CPU


def _attention_shapes(attributes: Mapping[str, Any]) -> list[int]:
    return [3 + each["operands"][0] for each in attributes["stages"] if each["kind"] == "reshape"]


def _scatter_types(attributes: Mapping[str, Any]) -> _Types:
    return None if attributes.get("reduction", "none") == "none" else _NONE


def _reduce_types(attributes: Mapping[str, Any]) -> _Types:
    return (*_SMALL, "bool") if attributes["function"] in ("min", "max") else _SMALL


def _resize_types(attributes: Mapping[str, Any]) -> _Types:
    return None if attributes.get("mode", "nearest") == "nearest" else _SMALL


_convolution = partial(Operation, types=_FLOATS, folds=False)
_rare = partial(Operation, types=_NONE, folds=False)

OPERATIONS = {
    "Accumulate": _rare(cumulative.accumulate),
    "ArgExtreme": Operation(arithmetic.arg_extreme, types=(*_SMALL, "int16", "uint16")),
    "Attention": Operation(attention.attention, planned=_attention_shapes, folds=False),
    "AveragePool": Operation(pooling.average_pool, types=_FLOATS, folds=False),
    "BatchNormalization": Operation(normalization.batch_normalization, types=_FLOATS),
    "BitCast": Operation(movement.bit_cast),
    "Col2Im": _rare(matrices.columns_to_image, planned=[1, 2]),
    "Concat": Operation(movement.concat),
    "Conv": _convolution(partial(convolution.convolution, transposed=False)),
    "ConvInteger": Operation(convolution.integer_convolution, folds=False),
    "ConvTranspose": _convolution(partial(convolution.convolution, transposed=True)),
    "DFT": _rare(signal.dft, planned=[1, 2]),
    "DeformableTaps": Operation(sampling.deformable_taps, types=_FLOATS, folds=False),
    "DepthToSpace": Operation(movement.depth_to_space),
    "Dequantize": Operation(partial(quantization.convert, quantization.dequantization)),
    "Det": _rare(matrices.determinant),
    "DynamicQuantize": Operation(quantization.dynamic_quantization, folds=False),
    "Einsum": Operation(products.einsum, types=_FLOATS, folds=False),
    "Expand": Operation(shapes.expand, planned=[1]),
    "Flatten": Operation(shapes.flatten),
    "Frames": Operation(signal.frames, planned=[1, 2]),
    "Gather": Operation(indexing.gather),
    "GatherElements": Operation(indexing.gather_elements),
    "GatherND": Operation(indexing.gather_nd),
    "GlobalPool": Operation(arithmetic.global_pool, types=_FLOATS),
    "GridSample": Operation(sampling.grid_sample, types=_FLOATS, folds=False),
    "GroupNormalization": Operation(normalization.group_normalization, types=_FLOATS),
    "InstanceNormalization": Operation(normalization.instance_normalization, types=_FLOATS),
    "KeyMask": Operation(heads.key_mask, folds=False),
    "Layer": Operation(layers.cached_layer, folds=False),
    "LayerNormalization": Operation(normalization.layer_normalization, types=_FLOATS),
    "Map": Operation(arithmetic.map_),
    "MatMul": Operation(products.matrix_product, types=_PRODUCTS, folds=False),
    "MatMulInteger": Operation(products.integer_product, folds=False),
    "MaxPool": Operation(pooling.max_pool, types=_SMALL, folds=False),
    "MaxUnpool": Operation(pooling.max_unpool, planned=[2], folds=False),
    "MelWeightMatrix": _rare(signal.mel_weight_matrix, planned=[0, 1, 2]),
    "MergeHeads": Operation(heads.merge_heads),
    "MoveAxis": Operation(shapes.move_axis),
    "Multinomial": _rare(random.multinomial),
    "Pad": Operation(movement.pad, planned=[1, 2, 3]),
    "PadMask": Operation(heads.pad_mask),
    "Quantize": Operation(partial(quantization.convert, quantization.quantization), types=_FLOATS),
    "RMSNormalization": Operation(normalization.rms_normalization, types=_FLOATS),
    "Random": _rare(random.random, planned=[0]),
    "Range": Operation(shapes.range_, planned=[0, 1, 2]),
    "Reduce": Operation(arithmetic.reduce, planned=[1], types=_reduce_types),
    "RepeatHeads": Operation(heads.repeat_heads),
    "Reshape": Operation(shapes.reshape, planned=[1]),
    "Resize": Operation(resize.resize, planned=[1, 2, 3], types=_resize_types),
    "RowMap": Operation(row_map.row_map, folds=False),
    "ScatterElements": Operation(indexing.scatter_elements, types=_scatter_types),
    "ScatterND": Operation(indexing.scatter_nd, types=_scatter_types),
    "Shape": Operation(shapes.shape),
    "Slice": Operation(shapes.slice_, planned=[1, 2, 3, 4]),
    "Softmax": Operation(normalization.softmax, types=_FLOATS, folds=False),
    "SpaceToDepth": Operation(movement.space_to_depth),
    "Split": Operation(shapes.split, planned=[1]),
    "SplitHeads": Operation(heads.split_heads),
    "Squeeze": Operation(shapes.squeeze, planned=[1]),
    "Tile": Operation(movement.tile, planned=[1]),
    "Transpose": Operation(shapes.transpose),
    "Unsqueeze": Operation(shapes.unsqueeze, planned=[1]),
}


def lower(builder: Builder, node: Node, inputs: Sequence[View | None]) -> Sequence[View]:
    if isinstance(builder, Recorder) and lacks_kernel(node):
        builder = RarePath(builder)
    with error_context(node.label):
        made = OPERATIONS[node.op].lower(builder, *inputs, **node.attributes)
    return [made] if isinstance(made, View) else made


def folds(node: Node) -> bool:
    """Whether the node may be computed ahead of the run, given the values of its inputs."""
    if node.op == "Map":
        return all(name in EXACT_FUNCTIONS for name, *_ in node.attributes["formula"])
    return node.op in OPERATIONS and OPERATIONS[node.op].folds


def planned_inputs(node: Node) -> list[Value]:
    """The inputs whose values the node's plan depends on: shapes, axes, scales and conditions."""
    positions = OPERATIONS[node.op].planned if node.op in OPERATIONS else [0] * (node.op == "If")
    positions = positions(node.attributes) if callable(positions) else positions
    return list(filter(None, map(node.input, positions)))


def planning_values(region: Graph, also: Iterable[Value] = ()) -> set[Value]:
    """The planned inputs of all nodes, and `also`, with what they are computed from."""
    needed = set(also)
    for node in reversed(region.nodes):
        needed.update(planned_inputs(node))
        for body in node.bodies.values():
            made = zip(body.outputs, node.outputs, strict=False)
            needed |= planning_values(body, (port.value for port, own in made if own in needed))
            given = zip(body.inputs[::-1], node.operands[::-1], strict=False)
            needed.update(outer for port, outer in given if port.value in needed)
        if node.op != "Shape" and not node.bodies and needed.intersection(node.outputs):
            needed.update(node.operands)
    return needed


def lacks_kernel(node: Node) -> bool:
    """Whether NumPy computes the node in a run, which is the rare path."""
    if node.op not in OPERATIONS:
        return not node.bodies
    dtypes = [value.dtype for value in (*node.operands, node.output)]
    if node.op != "Map":
        given = OPERATIONS[node.op].types
        types = given(node.attributes) if callable(given) else given
        return types is not None and (dtypes[0].name not in types or "float64" in dtypes)
    if node.function == "cast" and {dtype.name for dtype in dtypes} == {"float32", "float64"}:
        return False
    names = {name for name, *_ in node.attributes["formula"]}
    is_whole = all(dtype.kind != "f" for dtype in dtypes) or (
        node.function == "pow" and dtypes[0].kind != "f"
    )
    # Kernels compute in f32 and int64, which cannot hold the widest types.
    is_too_wide = any(dtype.name in ("float64", "uint64") for dtype in dtypes)
    return is_too_wide or not names <= (_INTEGER_FUNCTIONS if is_whole else VECTOR_FUNCTIONS.keys())
