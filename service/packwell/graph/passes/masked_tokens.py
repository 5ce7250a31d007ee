"""The passes that prepare a transformer for `plan.row_skipping`. They change no finite result."""

import heapq

from packwell.graph.ir import FLOAT32, Graph, Node, Value

_HEAVY = ("Attention", "Layer")


def guard_masked_sums(graph: Graph) -> None:
    """In sum(tokens * mask), make the product 0 where the mask is, without reading the tokens."""
    producers, late = graph.producers(), set[Value]()
    for node in graph.nodes:
        if node.op in _HEAVY or (node.op != "Shape" and late.intersection(node.operands)):
            late.update(node.outputs)
        product = producers.get(node.operands[0]) if node.op == "Reduce" else None
        if not product or product.function != "mul" or product.output.dtype != FLOAT32:
            continue
        x, mask = sorted(product.operands, key=lambda value: value not in late)
        flags = mask
        while (maker := producers.get(flags)) and (
            maker.op == "Expand" or maker.function == "cast"
        ):
            flags = maker.operands[0]
        if (
            x in late
            and mask not in late
            and not flags.is_constant
            and flags.dtype.name not in ("float64", "uint64")
        ):
            product.inputs = [flags, x, mask, Value.of(0, FLOAT32)]
            product.attributes["formula"] = [["mul", 1, 2], ["where", 0, 4, 3]]


def delay_layers(graph: Graph) -> None:
    """Sort the nodes so that masks are ready before the layers that could skip what they hide."""
    nodes, producers = graph.nodes, graph.producers()
    places, consumers = {node: place for place, node in enumerate(nodes)}, graph.consumers()
    missing = {node: sum(value in producers for value in node.operands) for node in nodes}
    ready = sorted((node.op in _HEAVY, places[node]) for node in nodes if not missing[node])
    graph.nodes = []
    while ready:
        graph.nodes.append(node := nodes[heapq.heappop(ready)[1]])
        readers: list[Node | None] = [each for value in node.outputs for each in consumers[value]]
        for reader in filter(None, readers):
            missing[reader] -= 1
            if not missing[reader]:
                heapq.heappush(ready, (reader.op in _HEAVY, places[reader]))
