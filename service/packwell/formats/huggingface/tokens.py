"""The blocks that depend on where each sequence lies among a run's tokens: attention and pooling.

Text runs as [token, width], with the sequences end to end and no padding.
"""

from dataclasses import replace
from typing import Any

from packwell.formats.huggingface.network import Network
from packwell.formats.huggingface.task import TextLimits
from packwell.graph.ir import INT64, Value

_LAST = 1 << 62  # as the end of a slice
# The only slices of an encoder's rows are those of `Tokens.columns`.
_BY_TOKEN = ("LayerNormalization", "Map", "MatMul", "RMSNormalization", "Slice")


class Tokens:
    """The inputs of a text graph, which `Task.text_inputs` makes."""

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
        """Return some tokens' rows of the encoder's output, and compute no others.

        After the last attention no row depends on another, so those nodes are written again for
        these rows alone.
        """
        nodes = self._net.nodes
        last = max((n for n, node in enumerate(nodes) if node.op == "RaggedAttention"), default=0)
        after = {node.output: node for node in nodes[last:] if node.op in _BY_TOKEN}
        selected: dict[Value, Value] = {}

        def select(value: Value) -> Value:
            if value.is_constant or value in selected:
                return selected.get(value, value)
            if node := after.get(value):
                inputs: list[Value | None] = list(map(select, node.operands))
                selected[value] = value.blank()
                copy = replace(node, inputs=inputs, outputs=[selected[value]])
                nodes.append(replace(copy, attributes=dict(node.attributes)))
            else:
                selected[value] = self._net.node("Gather", value, tokens)
            return selected[value]

        return select(x)
