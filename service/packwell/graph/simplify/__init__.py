"""Stage 2: rewrites that hold for every input shape and every CPU."""

from packwell.graph.nodes import Graph
from packwell.graph.simplify.activations import name_activations
from packwell.graph.simplify.folding import fold_constants, fold_normalization, infer_ranks
from packwell.graph.simplify.layers import make_layers
from packwell.graph.simplify.maps import merge_maps
from packwell.graph.simplify.quantized import skip_requantization, spell_out_quantization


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
