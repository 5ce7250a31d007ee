"""DeBERTa's disentangled attention: the scores of queries and keys against their distances."""

import numpy as np

from packwell.formats.huggingface.network import Network
from packwell.formats.huggingface.tokens import Tokens
from packwell.graph.ir import INT64, Value


def log_buckets(count: int, buckets: int, farthest: int) -> np.ndarray:
    """Return the bucket of each distance below `count`: its own, and past the middle its log's."""
    distances, middle = np.arange(count), buckets // 2

    def log(x: np.ndarray) -> np.ndarray:
        # A rounding can decide the bucket, so each step rounds to f32 as the library's does.
        return np.asarray(np.log(x.astype(np.float32), dtype=np.float64), np.float32)

    fractions = log(distances[middle + 1 :] / middle) / log(np.array((farthest - 1) / middle))
    distances[middle + 1 :] = np.ceil(fractions * np.float32(middle - 1)) + middle
    return distances


class RelativePositions:
    """Holds what all layers share: the rows that a run needs, and where each score finds its own.

    The table of relative embeddings has the buckets from `-span` up to `span`, and `buckets` has
    that of each distance from 0 on. Each layer projects the rows, so a run of short sequences
    takes only those that it can reach.
    """

    def __init__(
        self, net: Network, tokens: Tokens, table: Value, buckets: np.ndarray, span: int
    ) -> None:
        self._net = net
        buckets = np.minimum(buckets, span)
        lead = int((buckets - np.arange(len(buckets))).max())
        longest = net.node("Shape", tokens.positions)
        radius = net.compute(["min", net.compute(["add", longest, lead], INT64), span], INT64)
        start, end = (net.compute([sign, span, radius], INT64) for sign in ("sub", "add"))
        self.rows = net.node("Slice", table, start, end)

        # A negative distance counts from the end of this table.
        signed = Value.of(np.concatenate([np.minimum(buckets, span - 1), -buckets[:0:-1]]), INT64)
        distances = tokens.distances(tokens.position_ids)
        row = ["add", net.node("Gather", signed, distances), radius]
        query = net.node("Unsqueeze", tokens.numbers(), [1])
        # Attention reads no score past its sequence's end, so any token will do for those keys.
        key = ["min", ["sub", query, distances], ["sub", tokens.count(), 1]]
        self.of_queries, self.of_keys = (
            net.compute(["add", ["mul", token, ["add", radius, radius]], row], INT64)
            for token in (query, key)
        )

    def scores(self, x: Value, projected: Value, places: Value) -> Value:
        """Return [head, token, key], for queries or keys and the other kind's projected rows."""
        net = self._net
        by_head = net.node("Transpose", x, perm=[1, 0, 2])
        products = net.node("MatMul", by_head, net.node("Transpose", projected, perm=[1, 2, 0]))
        return net.node("Gather", net.node("Reshape", products, [0, -1]), places, axis=1)
