"""Prepares a transformer so that `plan.row_skipping` can skip its masked tokens.

Neither pass changes a finite result.
"""

import heapq

from packwell.graph.ir import FLOAT32, Graph, Node, Value

_HEAVY = ("Attention", "Layer")


def guard_masked_sums(graph: Graph) -> None:
    """Rewrite sum(tokens * mask) so that it does not read the tokens where the mask is 0."""
    producers = graph.producers()
    from_layers: set[Value] = set()  # whose values depend on a layer or an attention
    for node in graph.nodes:
        if node.op in _HEAVY or (node.op != "Shape" and from_layers.intersection(node.operands)):
            from_layers.update(node.outputs)
        product = producers.get(node.operands[0]) if node.op == "Reduce" else None
        if not product or product.function != "mul" or product.output.dtype != FLOAT32:
            continue
        tokens, mask = sorted(product.operands, key=lambda value: value not in from_layers)
        if tokens not in from_layers or mask in from_layers:
            continue
        flags = _before_expansion(mask, producers)
        if not flags.is_constant and flags.dtype.name not in ("float64", "uint64"):
            product.inputs = [flags, tokens, mask, Value.of(0, FLOAT32)]
            product.attributes["formula"] = [["mul", 1, 2], ["where", 0, 4, 3]]


def _before_expansion(mask: Value, producers: dict[Value, Node]) -> Value:
    """Return the value that was expanded or cast to give this mask."""
    while (node := producers.get(mask)) and (node.op == "Expand" or node.function == "cast"):
        mask = node.operands[0]
    return mask


def delay_layers(graph: Graph) -> None:
    """Sort the nodes so that masks are ready before the layers that could skip what they hide.

    It is a topological sort that takes a layer or an attention only when no other node is ready.
    """
    nodes = graph.nodes
    producers, consumers = graph.producers(), graph.consumers()
    priorities = {node: (node.op in _HEAVY, position) for position, node in enumerate(nodes)}
    missing_inputs = {node: sum(value in producers for value in node.operands) for node in nodes}
    ready = sorted(priorities[node] for node in nodes if not missing_inputs[node])
    graph.nodes = []
    while ready:
        _, position = heapq.heappop(ready)
        node = nodes[position]
        graph.nodes.append(node)
        for reader in (reader for value in node.outputs for reader in consumers[value] if reader):
            missing_inputs[reader] -= 1
            if not missing_inputs[reader]:
                heapq.heappush(ready, priorities[reader])
