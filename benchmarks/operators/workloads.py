"""Lists the layers to time, at batch 1 and with the sizes of the networks they are named for."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

INPUT_SCALE, WEIGHTS_SCALE = 1 / 127, 1 / 127


@dataclass(frozen=True)
class Layer:
    kind: str
    name: str
    source: tuple[int, int, int]  # height, width, channels
    channels: int
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    adjustment: int = 0
    size: int = 0  # of a resized image
    groups: int = 1

    @property
    def weights_shape(self) -> tuple[int, int, int, int]:
        return self.channels, self.kernel, self.kernel, self.source[2] // self.groups

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return 1, *self.source

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        overhang = self.kernel - 2 * self.padding
        if self.kind == "deconvolution":
            sides = [self.stride * (n - 1) + overhang + self.adjustment for n in self.source[:2]]
        else:
            sides = [self.size or (n - overhang) // self.stride + 1 for n in self.source[:2]]
        return 1, sides[0], sides[1], self.channels

    @property
    def weighted(self) -> bool:
        return self.kind not in ("max_pooling", "resize_bilinear")

    @property
    def multiply_adds(self) -> int:
        """The count by definition, so a method that needs fewer can pass the core's limit."""
        shape = self.input_shape if self.kind == "deconvolution" else self.output_shape
        return self.weighted * shape[1] * shape[2] * math.prod(self.weights_shape)

    @property
    def output_scale(self) -> float:
        return math.sqrt(math.prod(self.weights_shape[1:])) / 127 if self.weighted else INPUT_SCALE

    def tensors(self, dtype: type) -> tuple[NDArray, NDArray, NDArray]:
        """Return the input, the weights and the bias, with the same values in every type."""
        rng = np.random.default_rng(0)
        x, weights = (rng.integers(-127, 128, s) for s in (self.input_shape, self.weights_shape))
        bias = rng.integers(-5000, 5000, self.channels)
        if dtype == np.int8:
            return x.astype(dtype), weights.astype(dtype), bias.astype(np.int32)
        scaled = x * INPUT_SCALE, weights * WEIGHTS_SCALE, bias * INPUT_SCALE * WEIGHTS_SCALE
        return scaled[0].astype(dtype), scaled[1].astype(dtype), scaled[2].astype(dtype)


def _depthwise(name: str, source: tuple[int, int, int], *window: int) -> Layer:
    return Layer("depthwise", name, source, source[2], *window, groups=source[2])


_up, _dense, _pool, _resize = (
    partial(Layer, kind)
    for kind in ("deconvolution", "convolution", "max_pooling", "resize_bilinear")
)

SETS = {
    "deconvolution": [
        _up("fcn32", (9, 11, 21), 21, 64, 32),
        _up("fcn8", (36, 44, 21), 21, 16, 8),
        _up("enet-4.0", (64, 64, 32), 32, 3, 2, 1, 1),
        _up("enet-5.0", (128, 128, 16), 16, 3, 2, 1, 1),
        _up("enet-final", (256, 256, 16), 12, 2, 2),
        _up("espnet-2", (128, 256, 20), 20, 2, 2),
        _up("unet-up2", (56, 56, 256), 128, 2, 2),
        _up("dcgan-3", (16, 16, 256), 128, 4, 2, 1),
        _up("dcgan-rgb", (64, 64, 64), 3, 4, 2, 1),
        _up("simplepose-2", (16, 12, 256), 256, 4, 2, 1),
    ],
    "convolution": [
        _dense("resnet-stem", (224, 224, 3), 64, 7, 2, 3),
        _dense("resnet-56", (56, 56, 64), 64, 3, 1, 1),
        _dense("resnet-28", (28, 28, 128), 128, 3, 1, 1),
        _dense("resnet-14", (14, 14, 256), 256, 3, 1, 1),
        _dense("resnet-7", (7, 7, 512), 512, 3, 1, 1),
        _dense("resnet-down", (56, 56, 64), 128, 3, 2, 1),
        _dense("resnet-1x1", (14, 14, 1024), 256),
        _dense("mobilenet-expand", (56, 56, 24), 144),
    ],
    "channelwise": [
        _depthwise("mobilenet-112", (112, 112, 32), 3, 1, 1),
        _depthwise("mobilenet-56s2", (56, 56, 144), 3, 2, 1),
        _depthwise("mobilenet-14", (14, 14, 576), 3, 1, 1),
        _depthwise("mobilenetv3-28", (28, 28, 120), 5, 1, 2),
        _pool("resnet-pool", (112, 112, 64), 64, 3, 2, 1),
        _pool("vgg-pool2", (112, 112, 128), 128, 2, 2),
        _resize("deeplab-logits", (65, 65, 21), 21, size=513),
        _resize("fpn-2x", (56, 56, 128), 128, size=112),
    ],
    # Shapes at the edges of what the kernels are good at.
    "others": [
        _up("depthwise-up", (56, 56, 64), 64, 4, 2, 1, groups=64),
        _up("dcgan-0", (1, 1, 100), 1024, 4),
        _up("dcgan-1", (4, 4, 1024), 512, 4, 2, 1),
        _up("mask-head", (160, 160, 24), 1, 2, 2),
        _depthwise("convnext-28", (28, 28, 192), 7, 1, 3),
        _depthwise("efficientnet-56s2", (56, 56, 144), 5, 2, 2),
        _dense("resnext", (28, 28, 256), 256, 3, 1, 1, groups=32),
        _dense("to-grey", (128, 128, 32), 1, 5, 1, 2),
        _dense("patches", (224, 224, 3), 192, 16, 16),
        _dense("classifier", (1, 1, 2048), 1000),
    ],
}
