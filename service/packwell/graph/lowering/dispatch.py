"""Lowers one node, by calling the function that the table below has for its operation.

Each function takes a builder, then the node's inputs as views, and then its attributes by name.
"""

from collections.abc import Callable, Sequence
from functools import partial

from packwell.graph.ir import Node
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
    ragged,
    row_map,
    shapes,
)
from packwell.graph.lowering.ops.images import convolution, layers, pooling, resize, sampling
from packwell.graph.lowering.ops.rare import cumulative, matrices, random, signal
from packwell.graph.lowering.recorder import Recorder
from packwell.graph.lowering.views import View
from packwell.graph.operations.properties import lacks_kernel
from packwell.graph.operations.quantization import dequantize_expression, quantize_expression
from packwell.operators.parameters import error_context

LOWERINGS: dict[str, Callable[..., View | Sequence[View]]] = {
    "Accumulate": cumulative.accumulate,
    "AdapterShift": ragged.adapter_shift,
    "ArgExtreme": arithmetic.arg_extreme,
    "Attention": attention.attention,
    "AveragePool": pooling.average_pool,
    "BatchNormalization": normalization.batch_normalization,
    "BitCast": movement.bit_cast,
    "Col2Im": matrices.columns_to_image,
    "Concat": movement.concat,
    "Conv": partial(convolution.convolution, transposed=False),
    "ConvInteger": convolution.integer_convolution,
    "ConvTranspose": partial(convolution.convolution, transposed=True),
    "DFT": signal.dft,
    "DeformableTaps": sampling.deformable_taps,
    "DepthToSpace": movement.depth_to_space,
    "Dequantize": partial(quantization.convert, dequantize_expression),
    "Det": matrices.determinant,
    "DynamicQuantize": quantization.dynamic_quantization,
    "Einsum": products.einsum,
    "Expand": shapes.expand,
    "Flatten": shapes.flatten,
    "Frames": signal.frames,
    "Gather": indexing.gather,
    "GatherElements": indexing.gather_elements,
    "GatherND": indexing.gather_nd,
    "GlobalPool": arithmetic.global_pool,
    "GridSample": sampling.grid_sample,
    "GroupNormalization": normalization.group_normalization,
    "InstanceNormalization": normalization.instance_normalization,
    "KeyMask": heads.key_mask,
    "Layer": layers.apply_layer,
    "LayerNormalization": normalization.layer_normalization,
    "Map": arithmetic.map_,
    "MatMul": products.matrix_product,
    "MatMulInteger": products.integer_product,
    "MaxPool": pooling.max_pool,
    "MaxUnpool": pooling.max_unpool,
    "MelWeightMatrix": signal.mel_weight_matrix,
    "MergeHeads": heads.merge_heads,
    "MoveAxis": shapes.move_axis,
    "Multinomial": random.multinomial,
    "Pad": movement.pad,
    "PadMask": heads.pad_mask,
    "Quantize": partial(quantization.convert, quantize_expression),
    "RMSNormalization": normalization.rms_normalization,
    "RaggedAttention": ragged.ragged_attention,
    "Random": random.random,
    "Range": shapes.range_,
    "Reduce": arithmetic.reduce,
    "ReduceSegments": ragged.reduce_segments,
    "RepeatHeads": heads.repeat_heads,
    "Reshape": shapes.reshape,
    "Resize": resize.resize,
    "RowMap": row_map.row_map,
    "ScatterElements": indexing.scatter_elements,
    "ScatterND": indexing.scatter_nd,
    "Shape": shapes.shape,
    "Slice": shapes.slice_,
    "Softmax": normalization.softmax,
    "SpaceToDepth": movement.space_to_depth,
    "Split": shapes.split,
    "SplitHeads": heads.split_heads,
    "Squeeze": shapes.squeeze,
    "Tile": movement.tile,
    "Transpose": shapes.transpose,
    "Unsqueeze": shapes.unsqueeze,
}


def lower(builder: Builder, node: Node, inputs: Sequence[View | None]) -> Sequence[View]:
    """Lower a node with this builder, or on the rare path if it must run and has no kernel."""
    if isinstance(builder, Recorder) and lacks_kernel(node):
        builder = RarePath(builder)
    with error_context(node.label):
        outputs = LOWERINGS[node.op](builder, *inputs, **node.attributes)
    return [outputs] if isinstance(outputs, View) else outputs
