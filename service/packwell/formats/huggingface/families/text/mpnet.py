"""MPNet, which is RoBERTa with a learnt bias for the distance from a query to its key."""

from typing import ClassVar

from pydantic import Field

from packwell.formats.huggingface.config import Size
from packwell.formats.huggingface.families.text.bert import LayerNames, Roberta
from packwell.formats.huggingface.network import Network
from packwell.formats.huggingface.task import TextLimits
from packwell.formats.huggingface.tokens import Tokens
from packwell.graph.ir import INT64, Value

# The library fixes these, whatever the configuration says.
_PADDING_ID, _BUCKETS, _FARTHEST = 1, 32, 128


def _bucket(distance: int) -> int:
    """Return a bucket of its own for a distance below 8, and then two for each doubling."""
    size, half = abs(distance), _BUCKETS // 2
    bucket = size if size < 8 else min((size * size).bit_length() + 1, half - 1)
    return bucket + half if distance < 0 else bucket


class MPNet(Roberta):
    """All its layers share one bias."""

    prefix: ClassVar[str] = "mpnet"
    names: ClassVar[LayerNames] = LayerNames(
        projections=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_output="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )
    embeds_token_types: ClassVar[bool] = False

    vocab_size: Size = 30527
    relative_attention_num_buckets: Size = Field(_BUCKETS, ge=_BUCKETS)

    @property
    def limits(self) -> TextLimits:
        max_tokens = self.max_position_embeddings - _PADDING_ID - 1
        return TextLimits(max_tokens, has_token_types=False, padding_id=_PADDING_ID)

    def attention_bias(self, net: Network, tokens: Tokens) -> list[Value]:
        shape = self.relative_attention_num_buckets, self.num_attention_heads
        table = net.parameter("encoder.relative_attention_bias.weight", *shape)
        buckets = [_bucket(distance) for distance in range(-_FARTHEST, _FARTHEST + 1)]
        by_distance = net.node("Gather", net.node("Transpose", table), buckets, axis=1)
        distances = ["min", ["max", tokens.distances(tokens.positions), -_FARTHEST], _FARTHEST]
        columns = net.compute(["add", distances, _FARTHEST], INT64)
        return [net.node("Gather", by_distance, columns, axis=1)]
