"""DINOv2, which takes pictures of any size, and scales each branch of a layer."""

from math import isqrt
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from packwell.formats.huggingface.config import Epsilon
from packwell.formats.huggingface.families.images.blocks import shape_of
from packwell.formats.huggingface.families.images.vision_transformer import (
    HeightAndWidth,
    VisionTransformer,
)
from packwell.formats.huggingface.network import Network
from packwell.graph.ir import FLOAT32, Value

_LAST = 1 << 62  # as the end of a slice


class Dinov2(VisionTransformer):
    """Its embedding is the class token. Its head also reads the mean of the patches."""

    prefix: ClassVar[str] = "dinov2"
    norms: ClassVar[tuple[str, str]] = ("norm1", "norm2")
    renamed_layers: ClassVar[str] = "encoder.layer"

    mlp_ratio: Annotated[float, Field(gt=0, lt=1 << 24)] = 4
    layer_norm_eps: Epsilon = 1e-6
    patch_size: HeightAndWidth = (14, 14)
    use_swiglu_ffn: bool = False

    @model_validator(mode="after")
    def _check_squares(self) -> Self:
        if self.patch_size[0] != self.patch_size[1]:
            raise ValueError("patch_size must be square")
        if isqrt(self.patch_count) ** 2 != self.patch_count:
            raise ValueError("image_size must hold a square number of patches")
        return self

    @property
    def pixel_shape(self) -> tuple[int, int, int]:
        return self.num_channels, -1, -1

    def positions(self, net: Network, table: Value, patches: Value) -> Value:
        """Interpolate the patches' part of the table to this picture's rows and columns."""
        side, width = isqrt(self.patch_count), self.hidden_size
        grid = net.node("Reshape", net.node("Slice", table, [1], [_LAST], [1]), [side, side, width])
        no_scales, sizes = Value.of([], FLOAT32), shape_of(net, patches, 2, 4)
        # Resize's defaults are those of PyTorch's bicubic mode without `align_corners`.
        grid = net.node("Resize", grid, no_scales, sizes, mode="cubic", axes=[0, 1])
        first = net.node("Slice", table, [0], [1], [1])
        return net.node("Concat", first, net.node("Reshape", grid, [1, -1, width]), axis=1)

    def residual(self, net: Network, number: int, x: Value, branch: Value) -> Value:
        scale = net.parameter(f"layer_scale{number}.lambda1", self.hidden_size)
        return net.add(net.compute(["mul", branch, scale]), x)

    def feed_forward(self, net: Network, x: Value, renamed: bool) -> Value:
        mlp, width = net.within("mlp"), self.hidden_size
        inner = int(width * self.mlp_ratio)
        if self.use_swiglu_ffn:
            return self.swiglu(mlp, x, (inner * 2 // 3 + 7) // 8 * 8, renamed)
        wide = mlp.activation(self.hidden_act, mlp.linear("fc1", x, width, inner))
        return mlp.linear("fc2", wide, inner, width)

    def swiglu(self, net: Network, x: Value, inner: int, renamed: bool) -> Value:
        width = self.hidden_size
        if renamed:
            gate, up = (net.linear(name, x, width, inner) for name in ("gate_proj", "up_proj"))
        else:
            both = net.linear("weights_in", x, width, 2 * inner)
            gate, up = (net.node("Slice", both, [at], [at + inner], [2]) for at in (0, inner))
        gated = net.compute(["mul", net.activation("silu", gate), up])
        return net.linear("down_proj" if renamed else "weights_out", gated, inner, width)

    def embedding(self, net: Network, pixels: Value) -> Value:
        return self.class_token(net, pixels)

    def logits(self, net: Network, pixels: Value) -> Value:
        hidden = self.encode(self.encoder_in(net), pixels, class_only=False)
        patches = net.node("Slice", hidden, [1], [_LAST], [1])
        mean = net.node("Reduce", patches, [1], function="mean")
        both = net.node("Concat", net.node("Slice", hidden, [0], [1], [1]), mean, axis=2)
        features = net.node("Flatten", both)
        return net.linear("classifier", features, 2 * self.hidden_size, len(self.labels))
