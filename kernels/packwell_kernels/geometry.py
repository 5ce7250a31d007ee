"""Images, windows and ranges of positions: how operators describe a problem to the kernels."""

from typing import Any, NamedTuple, TypeAlias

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


class PositionRange(NamedTuple):
    """The positions along one axis at which a window is applied, and where they read and write."""

    positions: int
    input_origin: int
    output_origin: int
    output_step: int = 1

    def reaching(self, output: int, phase: Any) -> Any:
        """The first position at which `phase` falls on `output` or beyond."""
        return -((phase + (self.output_origin - output)) // self.output_step)
