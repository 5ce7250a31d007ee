"""ModernBERT, with rotary positions, gated feed-forward layers, and windows in most layers."""

from typing import ClassVar, Literal, Self

from pydantic import model_validator

from packwell.formats.huggingface.config import Activation, Epsilon, Size
from packwell.formats.huggingface.families.text.bert import Encoder
from packwell.formats.huggingface.families.text.rotary import (
    LayerType,
    RopeParameters,
    Rotary,
    Theta,
    check_layer_types,
)
from packwell.formats.huggingface.network import ACTIVATIONS, Network
from packwell.formats.huggingface.sentence_modules import Pooling
from packwell.formats.huggingface.task import TextLimits
from packwell.formats.huggingface.tokens import Tokens
from packwell.graph.ir import Value


class ModernBert(Encoder):
    """An encoder that normalizes before each block."""

    prefix: ClassVar[str] = "model"

    vocab_size: Size = 50368
    num_hidden_layers: Size = 22
    intermediate_size: Size = 1152
    max_position_embeddings: Size = 8192
    hidden_activation: Activation = "gelu"
    norm_eps: Epsilon = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    layer_types: list[LayerType] | None = None
    global_attn_every_n_layers: Size = 3
    local_attention: Size = 128
    sliding_window: Size | None = None
    rope_parameters: dict[LayerType, RopeParameters | None] | None = None
    rope_scaling: RopeParameters | None = None
    global_rope_theta: Theta = 160000.0
    local_rope_theta: Theta = 10000.0
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_bias: bool = False
    classifier_activation: Activation = "gelu"

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        check_layer_types(self.layer_types, self.num_hidden_layers)
        return self

    @property
    def limits(self) -> TextLimits:
        return TextLimits(self.max_position_embeddings, has_token_types=False)

    def encode(self, net: Network, tokens: Tokens) -> Value:
        x = net.embedding(
            "embeddings.tok_embeddings", tokens.ids, self.vocab_size, self.hidden_size
        )
        x = self._norm(net, "embeddings.norm", x)
        full = self._rotary(net, tokens, "full_attention", self.global_rope_theta)
        sliding = self._rotary(net, tokens, "sliding_attention", self.local_rope_theta)
        reach = self.sliding_window or self.local_attention // 2
        for number in range(self.num_hidden_layers):
            layer = net.within(f"layers.{number}")
            y = self._norm(layer, "attn_norm", x) if number else x
            if self._is_sliding(number):
                y = self._attention(layer, tokens, y, sliding, before=reach, after=reach)
            else:
                y = self._attention(layer, tokens, y, full)
            x = layer.add(y, x)
            x = layer.add(self._feed_forward(layer, tokens, self._norm(layer, "mlp_norm", x)), x)
        return self._norm(net, "final_norm", x)

    def sequence_head(self, net: Network, tokens: Tokens, hidden: Value) -> Value:
        pooling = Pooling(pooling_mode=self.classifier_pooling)
        return self.token_head(net, pooling.apply(net, tokens, hidden))

    def token_head(self, net: Network, hidden: Value) -> Value:
        x = net.linear(
            "head.dense", hidden, self.hidden_size, self.hidden_size, self.classifier_bias
        )
        x = self._norm(net, "head.norm", net.activation(self.classifier_activation, x))
        return super().token_head(net, x)

    def _is_sliding(self, number: int) -> bool:
        if self.layer_types:
            return self.layer_types[number] == "sliding_attention"
        return number % self.global_attn_every_n_layers != 0

    def _rotary(self, net: Network, tokens: Tokens, kind: LayerType, theta: float) -> Rotary:
        """Write the angles of a type of layer. The older setting, `theta`, counts last."""
        given = self.rope_scaling, (self.rope_parameters or {}).get(kind)
        theta = next((rope.rope_theta for rope in given if rope and rope.rope_theta), theta)
        return Rotary(net, tokens, self.depth, theta)

    def _attention(
        self, net: Network, tokens: Tokens, x: Value, rotary: Rotary, **window: int
    ) -> Value:
        width, heads = self.hidden_size, self.num_attention_heads
        joined = net.linear("attn.Wqkv", x, width, 3 * width, self.attention_bias)
        q, k, v = (tokens.heads(part, heads) for part in tokens.columns(joined, 3, width))
        q, k = rotary.apply(q), rotary.apply(k)
        attended = tokens.attention(net, q, k, v, scale=self.depth**-0.5, **window)
        return net.linear("attn.Wo", attended, width, width, self.attention_bias)

    def _feed_forward(self, net: Network, tokens: Tokens, x: Value) -> Value:
        width, wide = self.hidden_size, self.intermediate_size
        y, gate = tokens.columns(net.linear("mlp.Wi", x, width, 2 * wide, self.mlp_bias), 2, wide)
        gated = net.compute(["mul", [ACTIVATIONS[self.hidden_activation], y], gate])
        return net.linear("mlp.Wo", gated, wide, width, self.mlp_bias)

    def _norm(self, net: Network, name: str, x: Value) -> Value:
        return net.layer_norm(name, x, self.hidden_size, self.norm_eps, self.norm_bias)
