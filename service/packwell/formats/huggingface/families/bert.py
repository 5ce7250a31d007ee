"""BERT, and RoBERTa, which numbers its positions otherwise and has another head."""

from typing import ClassVar, Literal

from pydantic import NonNegativeInt

from packwell.formats.huggingface.config import Activation, Epsilon, Size
from packwell.formats.huggingface.families.base import TextFamily
from packwell.formats.huggingface.network import Network
from packwell.formats.huggingface.task import TextLimits
from packwell.formats.huggingface.tokens import Tokens
from packwell.graph.ir import Value


class Bert(TextFamily):
    """An encoder that normalizes after each residual sum."""

    prefix: ClassVar[str] = "bert"

    vocab_size: Size = 30522
    hidden_size: Size = 768
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    intermediate_size: Size = 3072
    hidden_act: Activation = "gelu"
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: Epsilon = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"

    @property
    def limits(self) -> TextLimits:
        return TextLimits(self.max_position_embeddings, has_token_types=True)

    def encode(self, net: Network, tokens: Tokens) -> Value:
        x = self.embeddings(net.within("embeddings"), tokens)
        for number in range(self.num_hidden_layers):
            layer = net.within(f"encoder.layer.{number}")
            x = self.feed_forward(layer, self.attention(layer.within("attention"), tokens, x))
        return x

    def embeddings(self, net: Network, tokens: Tokens) -> Value:
        width, types = self.hidden_size, tokens.types or Value.of([0])
        x = net.embedding("word_embeddings", tokens.ids, self.vocab_size, width)
        x = net.add(x, net.embedding("token_type_embeddings", types, self.type_vocab_size, width))
        rows = self.max_position_embeddings
        x = net.add(x, net.embedding("position_embeddings", tokens.position_rows, rows, width))
        return net.layer_norm("LayerNorm", x, width, self.layer_norm_eps)

    def attention(self, net: Network, tokens: Tokens, x: Value) -> Value:
        width, heads = self.hidden_size, self.num_attention_heads
        names = ("self.query", "self.key", "self.value")
        q, k, v = (tokens.heads(net.linear(name, x, width, width), heads) for name in names)
        attended = tokens.attention(net, q, k, v, scale=(width / heads) ** -0.5)
        return self.output(net, attended, width, x)

    def feed_forward(self, net: Network, x: Value) -> Value:
        wide = net.linear("intermediate.dense", x, self.hidden_size, self.intermediate_size)
        return self.output(net, net.activation(self.hidden_act, wide), self.intermediate_size, x)

    def output(self, net: Network, x: Value, width: int, residual: Value) -> Value:
        """Write a product back to the hidden size, its residual sum and its normalization."""
        y = net.add(net.linear("output.dense", x, width, self.hidden_size), residual)
        return net.layer_norm("output.LayerNorm", y, self.hidden_size, self.layer_norm_eps)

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
