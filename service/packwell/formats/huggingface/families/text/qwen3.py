"""Qwen3, a decoder that also serves for embeddings and for classification."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from packwell.formats.huggingface.config import Activation, Epsilon, Size
from packwell.formats.huggingface.families.base import TextFamily
from packwell.formats.huggingface.families.text.rotary import (
    LayerType,
    RopeParameters,
    Rotary,
    Theta,
    check_layer_types,
)
from packwell.formats.huggingface.network import Network
from packwell.formats.huggingface.task import TextLimits
from packwell.formats.huggingface.tokens import Tokens
from packwell.graph.ir import INT64, Value


class Qwen3(TextFamily):
    """Its queries share keys in groups, and both are normalized within each head."""

    prefix: ClassVar[str] = "model"

    vocab_size: Size = 151936
    hidden_size: Size = 4096
    intermediate_size: Size = 22016
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = 32
    head_dim: Size = 128
    hidden_act: Activation = "silu"
    max_position_embeddings: Size = 32768
    rms_norm_eps: Epsilon = 1e-6
    attention_bias: bool = False
    is_causal: bool = True
    layer_types: list[LayerType] | None = None
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28
    rope_parameters: RopeParameters | None = None
    rope_scaling: RopeParameters | None = None
    rope_theta: Theta = 10000.0
    pad_token_id: int | None = Field(None, gt=-(1 << 24), lt=1 << 24)
    token_classification_bias: bool = True
    per_layer_config: None = None

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        check_layer_types(self.layer_types, self.num_hidden_layers)
        if "sliding_attention" in (self.layer_types or ()) and not self._window_size:
            raise ValueError("sliding layer_types need use_sliding_window and a sliding_window")
        if self.num_attention_heads % self._key_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        return self

    @property
    def _key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def _window_size(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    @property
    def limits(self) -> TextLimits:
        return TextLimits(self.max_position_embeddings, has_token_types=False)

    def encode(self, net: Network, tokens: Tokens) -> Value:
        width, eps = self.hidden_size, self.rms_norm_eps
        x = net.embedding("embed_tokens", tokens.ids, self.vocab_size, width)
        rope = self.rope_scaling or self.rope_parameters or RopeParameters()
        rotary = Rotary(net, tokens, self.head_dim, rope.rope_theta or self.rope_theta)
        for number in range(self.num_hidden_layers):
            layer, window = net.within(f"layers.{number}"), self._window(number)
            y = layer.rms_norm("input_layernorm", x, width, eps)
            x = layer.add(self._attention(layer.within("self_attn"), tokens, y, rotary, window), x)
            y = layer.rms_norm("post_attention_layernorm", x, width, eps)
            x = layer.add(self._feed_forward(layer.within("mlp"), y), x)
        return net.rms_norm("norm", x, width, eps)

    def sequence_head(self, net: Network, tokens: Tokens, hidden: Value) -> Value:
        if self.pad_token_id is None:
            pooled = tokens.last(hidden)
        else:
            pooled = tokens.rows(hidden, self._last_unpadded(net, tokens))
        return net.linear("score", pooled, self.hidden_size, len(self.labels), bias=False)

    def token_head(self, net: Network, hidden: Value) -> Value:
        labels = len(self.labels)
        return net.linear("score", hidden, self.hidden_size, labels, self.token_classification_bias)

    def _last_unpadded(self, net: Network, tokens: Tokens) -> Value:
        """Write each sequence's last token that is not padding, or its first if all are."""
        is_padding = ["equal", tokens.ids, self.pad_token_id]
        positions = net.compute(["where", is_padding, 0, tokens.position_ids], INT64)
        column = net.node("Unsqueeze", net.compute(["cast", positions]), [1])
        last = net.node("Reshape", tokens.reduced("max", column, tokens.starts), [-1])
        return net.compute(["add", tokens.starts, net.compute(["cast", last], INT64)], INT64)

    def _window(self, number: int) -> dict[str, int]:
        """Return how many keys a layer's queries see before and after themselves, where limited."""
        is_sliding = number >= self.max_window_layers
        if self.layer_types:
            is_sliding = self.layer_types[number] == "sliding_attention"
        if is_sliding and (size := self._window_size):
            before, after = (size - 1, 0) if self.is_causal else (size, size)
            return {"before": before, "after": after}
        return {"after": 0} if self.is_causal else {}

    def _attention(
        self, net: Network, tokens: Tokens, x: Value, rotary: Rotary, window: dict[str, int]
    ) -> Value:
        width, depth, heads = self.hidden_size, self.head_dim, self.num_attention_heads
        q, k, v = (
            tokens.heads(net.linear(name, x, width, count * depth, self.attention_bias), count)
            for name, count in [
                ("q_proj", heads),
                ("k_proj", self._key_heads),
                ("v_proj", self._key_heads),
            ]
        )
        q = rotary.apply(net.rms_norm("q_norm", q, depth, self.rms_norm_eps))
        k = rotary.apply(net.rms_norm("k_norm", k, depth, self.rms_norm_eps))
        attended = tokens.attention(net, q, k, v, scale=depth**-0.5, **window)
        return net.linear("o_proj", attended, heads * depth, width, self.attention_bias)

    def _feed_forward(self, net: Network, x: Value) -> Value:
        width, wide = self.hidden_size, self.intermediate_size
        gate = net.activation(self.hidden_act, net.linear("gate_proj", x, width, wide, bias=False))
        gated = net.compute(["mul", net.linear("up_proj", x, width, wide, bias=False), gate])
        return net.linear("down_proj", gated, wide, width, bias=False)
