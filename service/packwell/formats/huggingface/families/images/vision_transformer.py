"""What the transformers of pictures share: patches, a class token and pre-norm layers."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, model_validator

from packwell.formats.huggingface.config import Activation, Epsilon, Size
from packwell.formats.huggingface.families.base import ImageFamily
from packwell.formats.huggingface.families.images.blocks import (
    convolution,
    dense_attention,
    shape_of,
)
from packwell.formats.huggingface.network import Network
from packwell.graph.ir import Value

_PROJECTIONS = ("attention.query", "attention.key", "attention.value", "output.dense")
_RENAMED_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


def _as_pair(size: Any) -> Any:
    if isinstance(size, list) and len(size) != 2:
        raise ValueError("it must be one number, or a height and a width")
    return size if isinstance(size, list) else (size, size)


HeightAndWidth = Annotated[tuple[Size, Size], BeforeValidator(_as_pair)]


class VisionTransformer(ImageFamily):
    """An encoder of [picture, token, width] that normalizes before attention and feed-forward.

    transformers renames some modules when it loads them, and saves those names if it is not asked
    for the original format. `renamed` says that a checkpoint has them.
    """

    norms: ClassVar[tuple[str, str]]
    """The names of a layer's two normalizations."""
    renamed_layers: ClassVar[str]
    """The module that lists the layers, in a renamed checkpoint."""
    renames: ClassVar[Mapping[str, str]] = {
        "encoder.layer.": "layers.",
        **{
            f"attention.{old}": f"attention.{new}"
            for old, new in zip(_PROJECTIONS, _RENAMED_PROJECTIONS, strict=True)
        },
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
        "weights_out": "down_proj",
    }

    hidden_size: Size = 768
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    head_dim: Size | None = None
    hidden_act: Activation = "gelu"
    layer_norm_eps: Epsilon
    image_size: HeightAndWidth = (224, 224)
    patch_size: HeightAndWidth
    num_channels: Size = 3
    qkv_bias: bool = True
    is_causal: Literal[False] | None = None

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if not self.patch_count:
            raise ValueError("patch_size must be no larger than image_size")
        if not self.head_dim and self.num_attention_heads > self.hidden_size:
            raise ValueError("num_attention_heads must be no larger than hidden_size")
        return self

    @property
    def patch_count(self) -> int:
        """The number of patches that the table of positions was learnt for."""
        (height, width), (patch_height, patch_width) = self.image_size, self.patch_size
        return (height // patch_height) * (width // patch_width)

    @abstractmethod
    def feed_forward(self, net: Network, x: Value, renamed: bool) -> Value:
        """Write a layer's feed-forward block."""

    def positions(self, net: Network, table: Value, patches: Value) -> Value:
        """Return each token's position embedding. `patches` is [picture, width, row, column]."""
        return table

    def residual(self, net: Network, number: int, x: Value, branch: Value) -> Value:
        """Add a layer's first or second branch to `x`."""
        return net.add(branch, x)

    def encode(self, net: Network, pixels: Value, class_only: bool) -> Value:
        """Write the encoder. With `class_only`, its last layer computes no other token."""
        x = self.embeddings(net.within("embeddings"), pixels)
        renamed = net.tensors.has_module(
            net.within(f"{self.renamed_layers}.0.attention.q_proj").path
        )
        layers = net.within(self.renamed_layers if renamed else "encoder.layer")
        for number in range(self.num_hidden_layers):
            is_last = number == self.num_hidden_layers - 1
            x = self.layer(layers.within(str(number)), x, class_only and is_last, renamed)
        return net.layer_norm("layernorm", x, self.hidden_size, self.layer_norm_eps)

    def class_token(self, net: Network, pixels: Value) -> Value:
        """Write the encoder, and return its class token as [picture, width]."""
        return net.node("Flatten", self.encode(self.encoder_in(net), pixels, class_only=True))

    def embeddings(self, net: Network, pixels: Value) -> Value:
        width, patch = self.hidden_size, self.patch_size
        projection = net.within("patch_embeddings.projection")
        patches = convolution(projection, pixels, self.num_channels, width, patch, patch)
        x = net.node("Reshape", net.node("Transpose", patches, perm=[0, 2, 3, 1]), [0, -1, width])
        shape = net.node("Concat", shape_of(net, pixels, 0, 1), [1, width], axis=0)
        class_tokens = net.node("Expand", net.parameter("cls_token", 1, 1, width), shape)
        table = net.parameter("position_embeddings", 1, 1 + self.patch_count, width)
        tokens = net.node("Concat", class_tokens, x, axis=1)
        return net.add(tokens, self.positions(net, table, patches))

    def layer(self, net: Network, x: Value, class_only: bool, renamed: bool) -> Value:
        width, eps = self.hidden_size, self.layer_norm_eps
        queries = context = net.layer_norm(self.norms[0], x, width, eps)
        if class_only:
            x, queries = (net.node("Slice", each, [0], [1], [1]) for each in (x, queries))
        attended = self.attention(net.within("attention"), queries, context, renamed)
        x = self.residual(net, 1, x, attended)
        normalized = net.layer_norm(self.norms[1], x, width, eps)
        return self.residual(net, 2, x, self.feed_forward(net, normalized, renamed))

    def attention(self, net: Network, queries: Value, context: Value, renamed: bool) -> Value:
        width, heads = self.hidden_size, self.num_attention_heads
        depth = self.head_dim or width // heads
        *names, output = _RENAMED_PROJECTIONS if renamed else _PROJECTIONS
        q, k, v = (
            net.linear(name, x, width, heads * depth, self.qkv_bias)
            for name, x in zip(names, (queries, context, context), strict=True)
        )
        attended = dense_attention(net, q, k, v, heads, scale=depth**-0.5)
        return net.linear(output, attended, heads * depth, width)
