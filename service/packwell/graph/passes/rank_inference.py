"""The pass that finds each value's rank, which the fusion passes need to judge a broadcast.

Knowing more here would fuse more into released models' layers, and so change their cache keys.
"""

from packwell.graph.ir import Graph, Node

_KEEP_RANK = """AveragePool BatchNormalization Concat Dequantize DynamicQuantize GlobalPool
    GridSample GroupNormalization InstanceNormalization LayerNormalization MaxPool MaxUnpool
    MoveAxis Pad Quantize RMSNormalization Resize Slice Softmax Split Tile Transpose"""
_FIXED_RANKS = {"DepthToSpace": 4, "Flatten": 2, "SpaceToDepth": 4}


def infer_ranks(graph: Graph) -> None:
    """Set the rank of each value where it is known. An unknown rank only prevents a fusion."""
    for node in graph.nodes:
        for value in node.outputs:
            is_parameter = node.op == "DynamicQuantize" and value is not node.output
            value.rank = 0 if is_parameter else _rank(node)
    for port in graph.outputs:
        if port.shape is None and port.value.rank is not None:
            port.shape = (-1,) * port.value.rank


def _rank(node: Node) -> int | None:
    ranks = [value.rank for value in node.operands]
    known = [rank for rank in ranks if rank is not None]
    second = node.input(1)
    listed = second if second and second.is_constant else None
    match node.op:
        case "Conv" | "ConvInteger" | "ConvTranspose":
            return ranks[1]
        case "Map" | "MatMul" if known == ranks and (node.op == "Map" or min(known) > 1):
            return max(known)
        case "Reshape" if listed is not None:
            return listed.size
        case "Reduce" | "ArgExtreme" if node.attributes.get("keepdims", 1):
            return ranks[0]
        case "Unsqueeze" | "Squeeze" | "Reduce" if listed is not None and listed.size and ranks[0]:
            return ranks[0] + listed.size * (1 if node.op == "Unsqueeze" else -1)
    return ranks[0] if node.op in _KEEP_RANK.split() else _FIXED_RANKS.get(node.op)
