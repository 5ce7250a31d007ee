"""ViT, which takes pictures of one size."""

from typing import ClassVar

from packwell.formats.huggingface.config import Activation, Epsilon, Size
from packwell.formats.huggingface.families.images.vision_transformer import (
    HeightAndWidth,
    VisionTransformer,
)
from packwell.formats.huggingface.network import Network
from packwell.graph.ir import Value


class Vit(VisionTransformer):
    """Its embedding is the class token, through the pooler if the checkpoint has one."""

    prefix: ClassVar[str] = "vit"
    norms: ClassVar[tuple[str, str]] = ("layernorm_before", "layernorm_after")
    renamed_layers: ClassVar[str] = "layers"

    intermediate_size: Size = 3072
    layer_norm_eps: Epsilon = 1e-12
    patch_size: HeightAndWidth = (16, 16)
    pooler_output_size: Size | None = None
    pooler_act: Activation = "tanh"

    @property
    def pixel_shape(self) -> tuple[int, int, int]:
        return (self.num_channels, *self.image_size)

    def feed_forward(self, net: Network, x: Value, renamed: bool) -> Value:
        width, inner = self.hidden_size, self.intermediate_size
        up, down = ("mlp.fc1", "mlp.fc2") if renamed else ("intermediate.dense", "output.dense")
        wide = net.activation(self.hidden_act, net.linear(up, x, width, inner))
        return net.linear(down, wide, inner, width)

    def embedding(self, net: Network, pixels: Value) -> Value:
        token, pooler = self.class_token(net, pixels), self.encoder_in(net).within("pooler")
        if not net.tensors.has_module(pooler.path):
            return token
        width = self.hidden_size
        pooled = pooler.linear("dense", token, width, self.pooler_output_size or width)
        return pooler.activation(self.pooler_act, pooled)

    def logits(self, net: Network, pixels: Value) -> Value:
        token = self.class_token(net, pixels)
        return net.linear("classifier", token, self.hidden_size, len(self.labels))
