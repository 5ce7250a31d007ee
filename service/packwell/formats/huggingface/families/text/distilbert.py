"""DistilBERT, which is BERT under other names, without token types."""

from typing import ClassVar

from pydantic import AliasChoices, Field

from packwell.formats.huggingface.config import Activation, Size
from packwell.formats.huggingface.families.text.bert import Bert, LayerNames
from packwell.formats.huggingface.network import Network
from packwell.formats.huggingface.tokens import Tokens
from packwell.graph.ir import Value

_EPSILON = 1e-12  # No setting changes it.


class DistilBert(Bert):
    """Its learnt and its sinusoidal positions are alike a table in the checkpoint."""

    prefix: ClassVar[str] = "distilbert"
    names: ClassVar[LayerNames] = LayerNames(
        layers="transformer.layer",
        projections=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        intermediate="ffn.lin1",
        output="ffn.lin2",
        output_norm="output_layer_norm",
    )
    embeds_token_types: ClassVar[bool] = False

    hidden_size: Size = Field(768, validation_alias=AliasChoices("hidden_size", "dim"))
    num_hidden_layers: Size = Field(
        6, validation_alias=AliasChoices("num_hidden_layers", "n_layers")
    )
    num_attention_heads: Size = Field(
        12, validation_alias=AliasChoices("num_attention_heads", "n_heads")
    )
    intermediate_size: Size = Field(3072, validation_alias="hidden_dim")
    hidden_act: Activation = Field("gelu", validation_alias="activation")

    def norm(self, net: Network, name: str, x: Value) -> Value:
        return net.layer_norm(name, x, self.hidden_size, _EPSILON)

    def sequence_head(self, net: Network, tokens: Tokens, hidden: Value) -> Value:
        width = self.hidden_size
        pooled = net.linear("pre_classifier", tokens.first(hidden), width, width)
        return net.linear("classifier", net.activation("relu", pooled), width, len(self.labels))
