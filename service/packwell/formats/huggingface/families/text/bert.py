"""BERT, and RoBERTa, which numbers its positions otherwise and has another head."""

from typing import ClassVar, Literal, NamedTuple

from pydantic import NonNegativeInt

from packwell.formats.huggingface.config import Activation, Epsilon, Size
from packwell.formats.huggingface.families.base import TextFamily
from packwell.formats.huggingface.network import Network
from packwell.formats.huggingface.task import TextLimits
from packwell.formats.huggingface.tokens import Tokens
from packwell.graph.ir import Value


class LayerNames(NamedTuple):
    """Where a checkpoint keeps its layers, and the modules within each."""

    layers: str = "encoder.layer"
    projections: tuple[str, ...] = (
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
    )
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    intermediate: str = "intermediate.dense"
    output: str = "output.dense"
    output_norm: str = "output.LayerNorm"


class Encoder(TextFamily):
    """A family whose heads divide its width, and whose tokens see in both directions."""

    vocab_size: Size = 30522
    hidden_size: Size = 768
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    intermediate_size: Size = 3072
    max_position_embeddings: Size = 512
    is_causal: Literal[False] | None = None
    per_layer_config: None = None

    @property
    def depth(self) -> int:
        """The width of one head."""
        return self.hidden_size // self.num_attention_heads


class Bert(Encoder):
    """An encoder that normalizes after each residual sum."""

    prefix: ClassVar[str] = "bert"
    names: ClassVar[LayerNames] = LayerNames()
    embeds_token_types: ClassVar[bool] = True

    hidden_act: Activation = "gelu"
    type_vocab_size: Size = 2
    layer_norm_eps: Epsilon = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"

    @property
    def limits(self) -> TextLimits:
        return TextLimits(self.max_position_embeddings, self.embeds_token_types)

    def encode(self, net: Network, tokens: Tokens) -> Value:
        x = self.embeddings(net.within("embeddings"), tokens)
        bias, scale = self.attention_bias(net, tokens), self.depth**-0.5
        for number in range(self.num_hidden_layers):
            layer = net.within(f"{self.names.layers}.{number}")
            q, k, v = (self.project(layer, name, tokens, x) for name in self.names.projections)
            x = self.finish_layer(layer, tokens.attention(layer, q, k, v, *bias, scale=scale), x)
        return x

    def embeddings(self, net: Network, tokens: Tokens) -> Value:
        width, types = self.hidden_size, tokens.types or Value.of([0])
        x = net.embedding("word_embeddings", tokens.ids, self.vocab_size, width)
        if self.embeds_token_types:
            rows = self.type_vocab_size
            x = net.add(x, net.embedding("token_type_embeddings", types, rows, width))
        rows = self.max_position_embeddings
        x = net.add(x, net.embedding("position_embeddings", tokens.position_rows, rows, width))
        return self.norm(net, "LayerNorm", x)

    def attention_bias(self, net: Network, tokens: Tokens) -> list[Value]:
        """Write the bias that all layers add to their scores, if there is one."""
        return []

    def project(self, net: Network, name: str, tokens: Tokens, x: Value) -> Value:
        """Write queries, keys or values, as [token, head, depth]."""
        width = self.hidden_size
        return tokens.heads(net.linear(name, x, width, width), self.num_attention_heads)

    def finish_layer(self, net: Network, attended: Value, x: Value) -> Value:
        """Write what follows the attention in a layer whose input is `x`."""
        names, width, wide = self.names, self.hidden_size, self.intermediate_size
        y = net.linear(names.attention_output, attended, width, width)
        x = self.norm(net, names.attention_norm, net.add(y, x))
        y = net.activation(self.hidden_act, net.linear(names.intermediate, x, width, wide))
        y = net.linear(names.output, y, wide, width)
        return self.norm(net, names.output_norm, net.add(y, x))

    def norm(self, net: Network, name: str, x: Value) -> Value:
        return net.layer_norm(name, x, self.hidden_size, self.layer_norm_eps)

    def sequence_head(self, net: Network, tokens: Tokens, hidden: Value) -> Value:
        width = self.hidden_size
        pooled = self.encoder_in(net).linear("pooler.dense", tokens.first(hidden), width, width)
        return net.linear("classifier", net.activation("tanh", pooled), width, len(self.labels))


class Roberta(Bert):
    """RoBERTa, XLM-RoBERTa and CamemBERT, whose tokenizers give no token types."""

    prefix: ClassVar[str] = "roberta"

    pad_token_id: NonNegativeInt = 1

    @property
    def limits(self) -> TextLimits:
        max_tokens = self.max_position_embeddings - self.pad_token_id - 1
        return TextLimits(max_tokens, has_token_types=False, padding_id=self.pad_token_id)

    def sequence_head(self, net: Network, tokens: Tokens, hidden: Value) -> Value:
        head, width = net.within("classifier"), self.hidden_size
        pooled = head.activation("tanh", head.linear("dense", tokens.first(hidden), width, width))
        return head.linear("out_proj", pooled, width, len(self.labels))
