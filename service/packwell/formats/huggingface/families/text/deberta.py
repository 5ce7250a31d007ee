"""DeBERTa-v2 and v3, which are BERT with disentangled attention."""

from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from packwell.formats.huggingface.config import Activation, Epsilon, Size
from packwell.formats.huggingface.families.text.bert import Bert, LayerNames
from packwell.formats.huggingface.families.text.disentangled import RelativePositions, log_buckets
from packwell.formats.huggingface.network import Network
from packwell.formats.huggingface.task import TextLimits
from packwell.formats.huggingface.tokens import Tokens
from packwell.graph.ir import INT64, Value

_QUERY, _KEY, _VALUE = (f"attention.self.{name}_proj" for name in ("query", "key", "value"))
_MOST_POSITIONS = 1 << 16  # A table has a bucket for each, and a run a bias for each pair.


def _split_options(options: Any) -> Any:
    if isinstance(options, str):
        return [option.strip() for option in options.lower().split("|")]
    return [] if options is None else options


_Options = Annotated[tuple[str, ...], BeforeValidator(_split_options)]


class Deberta(Bert):
    """A query also scores each key's distance ("c2p"), and a key each query's ("p2c")."""

    prefix: ClassVar[str] = "deberta"
    names: ClassVar[LayerNames] = LayerNames(projections=(_QUERY, _KEY, _VALUE))

    vocab_size: Size = 128100
    hidden_size: Size = 1536
    embedding_size: Size | None = None
    num_hidden_layers: Size = 24
    num_attention_heads: Size = 24
    intermediate_size: Size = 6144
    max_position_embeddings: Size = Field(512, le=_MOST_POSITIONS)
    type_vocab_size: NonNegativeInt = 0
    layer_norm_eps: Epsilon = 1e-7
    position_biased_input: bool = True
    relative_attention: bool = False
    max_relative_positions: int = Field(-1, lt=1 << 24)
    position_buckets: int = -1
    pos_att_type: _Options = ()
    share_att_key: bool = False
    norm_rel_ebd: _Options = ()
    conv_kernel_size: int = 0
    conv_groups: Size = 1
    conv_act: Activation = "tanh"
    pooler_hidden_act: Activation = "gelu"

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        has_buckets = self.relative_attention and self.position_buckets > 0
        if has_buckets and not 0 < self.position_buckets // 2 < self._farthest - 1:
            raise ValueError(
                "position_buckets must be from 2 to under twice the relative positions"
            )
        if self.conv_kernel_size > 0 and self.conv_kernel_size % 2 == 0:
            raise ValueError("conv_kernel_size must be odd")
        if self.hidden_size % self.conv_groups:
            raise ValueError("hidden_size must be a multiple of conv_groups")
        return self

    @property
    def _farthest(self) -> int:
        given = self.max_relative_positions
        return given if given > 0 else self.max_position_embeddings

    @property
    def limits(self) -> TextLimits:
        return TextLimits(self.max_position_embeddings, self.type_vocab_size > 0)

    def encode(self, net: Network, tokens: Tokens) -> Value:
        x = embedded = self.embeddings(net.within("embeddings"), tokens)
        net, terms = net.within("encoder"), len({"c2p", "p2c"}.intersection(self.pos_att_type))
        scale = (self.depth * (1 + terms)) ** -0.5
        relative = self._relative(net, tokens) if self.relative_attention and terms else None
        for number in range(self.num_hidden_layers):
            layer = net.within(f"layer.{number}")
            q, k, v = (self.project(layer, name, tokens, x) for name in self.names.projections)
            bias = [self._bias(layer, tokens, q, k, relative, scale)] if relative else []
            attended = tokens.attention(layer, q, k, v, *bias, scale=scale, bias_by_token=True)
            x = self.finish_layer(layer, attended, x)
            if number == 0 and self.conv_kernel_size > 0:
                y = self._convolve(net.within("conv.conv"), tokens, embedded)
                x = self.norm(net, "conv.LayerNorm", net.add(x, net.activation(self.conv_act, y)))
        return x

    def embeddings(self, net: Network, tokens: Tokens) -> Value:
        width = self.embedding_size or self.hidden_size
        x = net.embedding("word_embeddings", tokens.ids, self.vocab_size, width)
        if self.position_biased_input:
            rows = self.max_position_embeddings
            x = net.add(x, net.embedding("position_embeddings", tokens.position_ids, rows, width))
        if tokens.types:
            rows = self.type_vocab_size
            x = net.add(x, net.embedding("token_type_embeddings", tokens.types, rows, width))
        if width != self.hidden_size:
            x = net.linear("embed_proj", x, width, self.hidden_size, bias=False)
        return self.norm(net, "LayerNorm", x)

    def sequence_head(self, net: Network, tokens: Tokens, hidden: Value) -> Value:
        width = self.hidden_size
        pooled = net.linear("pooler.dense", tokens.first(hidden), width, width)
        pooled = net.activation(self.pooler_hidden_act, pooled)
        return net.linear("classifier", pooled, width, len(self.labels))

    def _relative(self, net: Network, tokens: Tokens) -> RelativePositions:
        count, span = self.max_position_embeddings, self._farthest
        buckets: np.ndarray = np.arange(count)
        if self.position_buckets > 0:
            span = self.position_buckets
            buckets = log_buckets(count, span, self._farthest)
        table = net.parameter("rel_embeddings.weight", 2 * span, self.hidden_size)
        relative = RelativePositions(net, tokens, table, buckets, span)
        if "layer_norm" in self.norm_rel_ebd:
            relative.rows = self.norm(net, "LayerNorm", relative.rows)
        return relative

    def _bias(
        self,
        net: Network,
        tokens: Tokens,
        q: Value,
        k: Value,
        relative: RelativePositions,
        scale: float,
    ) -> Value:
        def scores(x: Value, name: str, places: Value) -> Value:
            name = name if self.share_att_key else name.replace("self.", "self.pos_")
            return relative.scores(x, self.project(net, name, tokens, relative.rows), places)

        terms = [scores(q, _KEY, relative.of_queries)] if "c2p" in self.pos_att_type else []
        if "p2c" in self.pos_att_type:
            terms.append(scores(k, _QUERY, relative.of_keys))
        return net.compute(["mul", ["add", *terms] if len(terms) == 2 else terms[0], scale])

    def _convolve(self, net: Network, tokens: Tokens, x: Value) -> Value:
        """Apply an `nn.Conv1d` to each token's own window, which has zeros outside its sequence."""
        width, size, groups = self.hidden_size, self.conv_kernel_size, self.conv_groups
        weight = net.parameter("weight", width, width // groups, size)
        steps = Value.of(np.arange(size) - size // 2, INT64)
        number, position = (
            net.node("Unsqueeze", n, [1]) for n in (tokens.numbers(), tokens.position_ids)
        )
        taps = net.compute(
            ["min", ["max", ["add", number, steps], 0], ["sub", tokens.count(), 1]], INT64
        )
        found = net.node("Gather", tokens.position_ids, taps)
        inside = net.compute(["equal", found, ["add", position, steps]], INT64)
        windows = net.compute(
            ["where", net.node("Unsqueeze", inside, [2]), net.node("Gather", x, taps), 0]
        )
        line = net.node("Transpose", net.node("Reshape", windows, [1, -1, width]), perm=[0, 2, 1])
        y = net.node(
            "Conv", line, weight, net.parameter("bias", width), strides=[size], group=groups
        )
        return net.node("Reshape", net.node("Transpose", y, perm=[0, 2, 1]), [-1, width])
