"""Simplifies an imported graph, with rewrites that hold for every input shape and every CPU."""

from packwell.graph.ir import Graph
from packwell.graph.load_meter import LoadMeter
from packwell.graph.passes.activation_fusion import fuse_activations
from packwell.graph.passes.attention_fusion import fuse_attention
from packwell.graph.passes.common_subexpressions import merge_common_subexpressions
from packwell.graph.passes.constant_folding import (
    fold_constants,
    fold_normalization,
    inline_captured_constants,
)
from packwell.graph.passes.elementwise_fusion import fuse_elementwise
from packwell.graph.passes.layer_fusion import fuse_layers
from packwell.graph.passes.masked_tokens import delay_layers, guard_masked_sums
from packwell.graph.passes.narrow_tables import keep_tables_narrow
from packwell.graph.passes.quantization import decompose_quantization, skip_requantization
from packwell.graph.passes.rank_inference import infer_ranks
from packwell.graph.passes.row_fusion import fuse_lookups, make_row_maps


def simplify(graph: Graph, meter: LoadMeter, fuse: bool = True, is_body: bool = False) -> None:
    """Run the passes in order, in place. Without `fuse`, only fold constants and make layers.

    `is_body` says that the graph is a branch or a loop's body, which a run may never reach.
    """
    dequantizers = fold_constants(graph, meter, is_body)
    infer_ranks(graph)
    for node in graph.nodes:
        inline_captured_constants(node)
        for body in node.bodies.values():
            simplify(body, meter, fuse, is_body=True)
    if fuse:
        fold_normalization(graph, meter)
        fuse_activations(graph)
        skip_requantization(graph)
    fuse_layers(graph, dequantizers, meter, fuse)
    keep_tables_narrow(graph)
    if fuse:
        merge_common_subexpressions(graph)
        decompose_quantization(graph)
        fuse_attention(graph)
        make_row_maps(graph)
        if any(node.op == "Attention" for node in graph.nodes):
            guard_masked_sums(graph)
            delay_layers(graph)
        fuse_elementwise(graph)
        fuse_lookups(graph)
    meter.charge_weights(sum(value.nbytes for value in graph.consumers() if value.is_constant))
