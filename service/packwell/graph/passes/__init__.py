"""Stage 2: rewrites that hold for every input shape and every CPU."""

from packwell.graph.ir import Graph
from packwell.graph.passes.activation_fusion import name_activations
from packwell.graph.passes.constant_folding import fold_constants, fold_normalization, infer_ranks
from packwell.graph.passes.elementwise_fusion import merge_maps
from packwell.graph.passes.layer_fusion import make_layers
from packwell.graph.passes.quantization import skip_requantization, spell_out_quantization


def simplify(graph: Graph, fuse: bool = True) -> None:
    """Without `fuse`, every node that is left runs by itself."""
    quantized = fold_constants(graph)
    infer_ranks(graph)
    if fuse:
        fold_normalization(graph)
        name_activations(graph)
        skip_requantization(graph)
    make_layers(graph, quantized, fuse)
    if fuse:
        spell_out_quantization(graph)
        merge_maps(graph)
