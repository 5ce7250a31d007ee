"""The blocks that depend on where each sequence lies among a run's tokens: attention and pooling.

Text runs as [token, width], with the sequences end to end and no padding.
"""

from functools import cache
from typing import Any

import numpy as np

from packwell.formats.huggingface.network import Network
from packwell.formats.huggingface.task import TextLimits
from packwell.graph.ir import INT64, Graph, Node, Value

_LAST = 1 << 62  # as the end of a slice


class Tokens:
    """The inputs of a text graph, which `items.joined` makes of its texts."""

    def __init__(self, net: Network, limits: TextLimits) -> None:
        self._net = net
        self.ids = net.input("input_ids", INT64, (-1,))
        self.position_ids = net.input("position_ids", INT64, (-1,))
        """Each token's position in its sequence."""
        self.position_rows = self.position_ids
        """Each token's row in the table of learnt positions."""
        if limits.padding_id is not None:
            self.position_rows = net.input("position_rows", INT64, (-1,))
        self.offsets = net.input("offsets", INT64, (-1,))
        """Each sequence's first token, and then the number of tokens."""
        self.positions = net.input("positions", INT64, (-1,))
        """0, 1, 2 and so on, for the longest sequence."""
        self.types = net.input("token_type_ids", INT64, (-1,)) if limits.has_token_types else None
        self.starts = net.node("Slice", self.offsets, [0], [-1])
        self.ends = net.node("Slice", self.offsets, [1], [_LAST])

    def count(self) -> Value:
        """Return the number of tokens in the run, as a scalar."""
        return self._net.node("Gather", self._net.node("Shape", self.ids), 0)

    def numbers(self) -> Value:
        """Return 0, 1, 2 and so on, for all the tokens in the run."""
        return self._net.node("Range", Value.of(0, INT64), self.count(), 1)

    def heads(self, x: Value, count: int) -> Value:
        """Split [token, width] into [token, head, depth]."""
        return self._net.node("Reshape", x, [0, count, -1])

    def columns(self, x: Value, count: int, width: int) -> list[Value]:
        """Split [token, count * width] into that many of [token, width]."""
        starts = range(0, count * width, width)
        return [self._net.node("Slice", x, [start], [start + width], [1]) for start in starts]

    def distances(self, queries: Value) -> Value:
        """Return [query, key]: each of these positions less each of the longest sequence."""
        column = self._net.node("Unsqueeze", queries, [1])
        return self._net.compute(["sub", column, self.positions], INT64)

    def attention(
        self, net: Network, q: Value, k: Value, v: Value, *bias: Value, **attributes: Any
    ) -> Value:
        """Attend within each sequence, as the IR's RaggedAttention does, and merge the heads."""
        inputs = self.offsets, self.positions, *bias
        return net.node(
            "Reshape", net.node("RaggedAttention", q, k, v, *inputs, **attributes), [0, -1]
        )

    def reduced(self, function: str, x: Value, starts: Value) -> Value:
        """Return the "add" or the "max" of each sequence's rows, from these tokens on."""
        return self._net.node("ReduceSegments", x, starts, self.ends, function=function)

    def first(self, x: Value) -> Value:
        """Return each sequence's first row."""
        return self.rows(x, self.starts)

    def last(self, x: Value) -> Value:
        """Return each sequence's last row."""
        return self.rows(x, self._net.compute(["sub", self.ends, 1], INT64))

    def rows(self, x: Value, tokens: Value) -> Value:
        """Return the row of one token in each sequence, and compute as few others as possible.

        After the last attention's keys and values, no row depends on another. So those nodes are
        written again for these rows alone.
        """
        nodes = self._net.nodes
        attention = next(node for node in reversed(nodes) if node.op == "RaggedAttention")
        # A window or a bias needs the query's position, so such an attention keeps all its rows.
        has_positions = attention.input(5) or {"before", "after"} & attention.attributes.keys()
        whole = attention.outputs if has_positions else attention.operands[1:]
        needed = set(Graph([], [], nodes).needed_for(whole))
        makers = {node.output: node for node in nodes if node not in needed}

        @cache
        def select(value: Value) -> Value:
            node = makers.get(value)
            if value.is_constant:
                return value
            if node is attention:
                q, *others = node.operands
                return write_again(node, [select(q), *others], one_query=True)
            if node and _is_by_token(node):
                return write_again(node, list(map(select, node.operands)))
            return self._net.node("Gather", value, tokens)

        def write_again(node: Node, inputs: list[Value], **more: Any) -> Value:
            result = node.output.blank()
            nodes.append(Node(node.op, [*inputs], [result], node.attributes | more, node.label))
            return result

        return select(x)


def _is_by_token(node: Node) -> bool:
    """Return whether each row of a node's result depends only on that row of its inputs."""
    if node.op == "Reshape":  # A size of 0 keeps the axis as it is.
        return node.operands[1].is_constant and np.asarray(node.constant(1))[0] == 0
    if node.op == "MatMul":
        return node.operands[1].is_constant
    return node.op in ("AdapterShift", "LayerNormalization", "Map", "RMSNormalization")
