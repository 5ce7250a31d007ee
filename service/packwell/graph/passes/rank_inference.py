"""Finds each value's rank, which the fusion passes need to judge a broadcast.

Knowing more here would fuse more into released models' layers, and so change their cache keys.
"""

from packwell.graph.ir import Graph, Node

_KEEP_RANK = """AdapterShift AveragePool BatchNormalization Concat Dequantize DynamicQuantize
    GlobalPool GridSample GroupNormalization InstanceNormalization LayerNormalization MatMulLowBit
    MaxPool MaxUnpool MoveAxis Pad Quantize RMSNormalization RaggedAttention ReduceSegments Resize
    Slice Softmax Split Tile Transpose"""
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
    """Return the rank of a node's outputs, or None if it is unknown."""
    ranks = [value.rank for value in node.operands]
    known = [rank for rank in ranks if rank is not None]
    second = node.input(1)
    listed = second.size if second and second.is_constant else None  # sizes or axes
    match node.op:
        case "Conv" | "ConvInteger" | "ConvTranspose":
            return ranks[1]
        case "Map" if known == ranks:
            return max(known)
        case "MatMul" if known == ranks and min(known) > 1:
            return max(known)
        case "Reshape" if listed is not None:
            return listed
        case "Reduce" | "ArgExtreme" if node.attributes.get("keepdims", 1):
            return ranks[0]
        case "Unsqueeze" if listed and ranks[0]:
            return ranks[0] + listed
        case "Squeeze" | "Reduce" if listed and ranks[0]:
            return ranks[0] - listed
    return ranks[0] if node.op in _KEEP_RANK.split() else _FIXED_RANKS.get(node.op)
