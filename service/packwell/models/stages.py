"""Tells by their content which stages of one model are also another's."""

from collections.abc import Collection, Sequence

from blake3 import blake3

from packwell.graph.plan import Weights
from packwell.graph.plan.spans import Spans
from packwell.models.terms import PackedTerms


class Stages:
    """A model as its stages: the embeddings, each block of its trunk, and the layers of its head.

    Two models have equal `keys` at a stage if it has the same nodes and the same weights in both.
    A cache maps equal weights once, so their addresses stand for them while both models live.
    An adapter's terms are arguments of a run, and have `term_keys` apart.
    """

    def __init__(
        self,
        spans: Spans,
        weights: Weights,
        terms: PackedTerms | None,
        own_layers: Collection[int],
    ) -> None:
        self.spans, self.weights, self.terms = spans, weights, terms
        keys = []
        for stage, shared_slots in zip(spans.stages, spans.shared_slots, strict=True):
            digest = blake3(stage.digest.encode() + weights.select(stage.weights).key)
            keys.append(digest.update(terms.key(shared_slots) if terms else b"").digest(16))
        self.keys = tuple(keys)
        self.term_keys = tuple(terms.key(slots) if terms else b"" for slots in spans.slots)
        is_own = [any(n.output.number in own_layers for n in s.layers) for s in spans.stages]
        first_own = is_own.index(True, 1) if any(is_own[1:]) else 0
        self.head = first_own if first_own >= spans.first_in_head else 0
        """The first stage of a head of its own, or 0. Its trunk's plan then serves other models."""

    @property
    def trunk(self) -> tuple[tuple[bytes, ...], tuple[bytes, ...]]:
        """The keys and the term keys of the stages before its head."""
        end = self.spans.first_in_head
        return self.keys[:end], self.term_keys[:end]

    @property
    def trunk_key(self) -> bytes:
        """Equal for models that can share a run: those with the same first block."""
        return self.keys[min(1, len(self.keys) - 1)]


def passes_through_trunk(models: Sequence[Stages]) -> float:
    """Return what one item costs for all these models, in units of its cost for one."""
    if len(models) < 2:
        return 1
    ends = range(2, models[0].spans.first_in_head + 1)
    trunks = {each.trunk for each in models}
    passes = [len({(keys[:end], terms[:end]) for keys, terms in trunks}) for end in ends]
    return sum(passes) / len(passes) if passes else len(trunks)
