"""The shapes that kernels work on."""

from typing import NamedTuple, TypeAlias

Pair: TypeAlias = tuple[int, int]


class Image(NamedTuple):
    """An NHWC tensor whose pixels lie `pixel_stride` elements apart."""

    batch: int
    height: int
    width: int
    channels: int
    pixel_stride: int

    @property
    def size(self) -> Pair:
        return self.height, self.width

    @property
    def row_pitch(self) -> int:
        return self.width * self.pixel_stride

    @property
    def image_pitch(self) -> int:
        return self.height * self.row_pitch


class Window(NamedTuple):
    """The taps of a filter or a pool along one axis."""

    size: int
    stride: int = 1
    dilation: int = 1

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1
