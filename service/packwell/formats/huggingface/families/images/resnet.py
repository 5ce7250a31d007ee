"""ResNet, with basic or bottleneck layers, which takes pictures of any size."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from packwell.formats.huggingface.config import Activation, Size
from packwell.formats.huggingface.families.base import ImageFamily
from packwell.formats.huggingface.families.images.blocks import batch_norm, convolution
from packwell.formats.huggingface.network import Network
from packwell.graph.ir import Value

_REDUCTION = 4  # of the channels within a bottleneck

_ByStage = Annotated[tuple[Size, ...], Field(min_length=1)]


class Resnet(ImageFamily):
    """Its embedding is the mean of each channel after the last stage."""

    prefix: ClassVar[str] = "resnet"

    num_channels: Size = 3
    embedding_size: Size = 64
    hidden_sizes: _ByStage = (256, 512, 1024, 2048)
    depths: _ByStage = (3, 4, 6, 3)
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    hidden_act: Activation = "relu"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if len(self.depths) != len(self.hidden_sizes):
            raise ValueError("depths and hidden_sizes must list the same number of stages")
        if self.layer_type == "bottleneck" and min(self.hidden_sizes) < _REDUCTION:
            raise ValueError(f"the hidden_sizes of bottleneck layers must be at least {_REDUCTION}")
        return self

    @property
    def pixel_shape(self) -> tuple[int, int, int]:
        return self.num_channels, -1, -1

    def embedding(self, net: Network, pixels: Value) -> Value:
        net, channels = self.encoder_in(net), self.embedding_size
        stem = net.within("embedder.embedder")
        x = stem.activation(self.hidden_act, _conv(stem, pixels, self.num_channels, channels, 7, 2))
        x = stem.node(
            "MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, indices=False
        )
        for stage, (outputs, depth) in enumerate(zip(self.hidden_sizes, self.depths, strict=True)):
            stride = 2 if stage or self.downsample_in_first_stage else 1
            for number in range(depth):
                layer = net.within(f"encoder.stages.{stage}.layers.{number}")
                x = self.layer(layer, x, channels, outputs, stride)
                channels, stride = outputs, 1
        return net.node("Flatten", net.node("GlobalPool", x, function="mean"))

    def layer(self, net: Network, x: Value, inputs: int, outputs: int, stride: int) -> Value:
        if self.layer_type == "basic":
            shapes = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        else:
            inner = outputs // _REDUCTION
            first, second = (stride, 1) if self.downsample_in_bottleneck else (1, stride)
            shapes = [(inputs, inner, 1, first), (inner, inner, 3, second), (inner, outputs, 1, 1)]
        y = _conv(net.within("layer.0"), x, *shapes[0])
        for number, shape in enumerate(shapes[1:], 1):
            # transformers applies `hidden_act` only after the sum, and ReLU within the branch.
            y = _conv(net.within(f"layer.{number}"), net.activation("relu", y), *shape)
        if inputs != outputs or stride != 1:
            x = _conv(net.within("shortcut"), x, inputs, outputs, 1, stride)
        return net.activation(self.hidden_act, net.add(y, x))

    def logits(self, net: Network, pixels: Value) -> Value:
        pooled = self.embedding(net, pixels)
        return net.linear("classifier.1", pooled, self.hidden_sizes[-1], len(self.labels))


def _conv(net: Network, x: Value, inputs: int, outputs: int, size: int, stride: int) -> Value:
    """Write a square convolution, padded by half its size, and its batch normalization."""
    window = (size, size), (stride, stride), size // 2
    y = convolution(net.within("convolution"), x, inputs, outputs, *window, bias=False)
    return batch_norm(net.within("normalization"), y, outputs)
