"""The kernels that make the factors of a tile's terms: differences of pixels, and sums of taps."""

from collections.abc import Mapping
from functools import partial, reduce
from itertools import cycle
from operator import add, sub
from typing import Generic, NamedTuple

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.types import F32, I64, Type
from packwell_kernels.codegen.values import Value
from packwell_kernels.conv.karatsuba.tiles import Tile
from packwell_kernels.datatypes import DataType
from packwell_kernels.geometry import Pair
from packwell_kernels.runtime.program import Word

_ENERGIES = 3  # sums of squares, so that none waits for the last


class Source(NamedTuple, Generic[Word]):
    """The first argument of `subtract_pixels`: how an image is cut into tiles."""

    height: Word
    width: Word
    channels: Word
    pixel_bytes: Word
    top: Word  # of the first tile's pixels
    left: Word
    tiles_across: Word
    tile_bytes: Word  # of its factors
    zeros: Word  # a pixel of them


class Tiles(NamedTuple, Generic[Word]):
    """Its second argument: some tiles that follow each other, row by row."""

    image: Word
    first: Word
    tiles: Word
    factors: Word  # f32 [tile, term, channel]
    verdicts: Word  # a word for each tile, which is 0 unless it needs the plain method


@partial(generated, arity=2)
def subtract_pixels(code: FunctionBuilder, tile: Tile, dtype: DataType, lanes: int) -> None:
    """Write the input's factors, and find the tiles that hold a huge value or a NaN.

    Differences would turn an infinity into NaN, and may overflow near the largest float.
    """
    source = code.record(Source[Value], code.arguments[0])
    block = code.record(Tiles[Value], code.arguments[1])
    row, column = (
        Variable(n) for n in (block.first // source.tiles_across, block.first % source.tiles_across)
    )
    with code.loop(block.tiles) as number:
        addresses = _pixel_addresses(tile, source, block.image, row.value, column.value)
        energies = [Variable(code.constant(F32 * lanes, 0)) for _ in range(_ENERGIES)]
        with code.vectors(source.channels, lanes) as channel:
            pixels = {
                position: dtype.load(address.pointer(dtype.stored) + channel, lanes)
                for position, address in addresses.items()
            }
            place = (block.factors + number * source.tile_bytes).pointer(F32) + channel
            for (ys, xs), energy in zip(tile.terms, cycle(energies)):
                factor = reduce(
                    sub, (reduce(sub, (pixels[y, x] for x in xs.pixels)) for y in ys.pixels)
                )
                place.store(factor)
                place += source.channels
                energy.value = factor.multiply_add(factor, energy.value)
        is_huge = ~(reduce(add, (energy.value for energy in energies)) < float("inf"))
        block.verdicts.pointer(I64)[number] = is_huge.view(Type("u", lanes)).to(I64)
        is_last = (column.value + 1).equals(source.tiles_across)
        row.value = is_last.select(row.value + 1, row.value)
        column.value = is_last.select(0, column.value + 1)


def _pixel_addresses(
    tile: Tile, source: Source[Value], image: Value, row: Value, column: Value
) -> Mapping[Pair, Value]:
    (height, width), (down, across) = tile.size, tile.windows
    top = source.top + row * (height * down.stride)
    left = source.left + column * (width * across.stride)
    row_bytes = source.width * source.pixel_bytes
    corner = image + top * row_bytes + left * source.pixel_bytes
    return {
        (y, x): ((top + y).within(source.height) & (left + x).within(source.width)).select(
            corner + y * row_bytes + x * source.pixel_bytes, source.zeros
        )
        for y in range(down.size + (height - 1) * down.stride)
        for x in range(across.size + (width - 1) * across.stride)
    }


@partial(generated, arity=4)
def add_taps(code: FunctionBuilder, tile: Tile, dtype: DataType) -> None:
    """Turn a packed panel of [tap, input, column] into an f32 one of [term, input, column]."""
    packed, panel, columns, inputs = code.arguments
    biases, result, lanes = packed.pointer(F32), panel.pointer(F32), code.target.lanes
    with code.loop(columns, step=lanes) as column:
        result[column] = (biases + column).load(lanes)
    result += columns
    weights, size = (biases + columns).view(dtype.stored), columns * inputs
    for ys, xs in tile.terms:
        taps = [weights + (y * tile.windows[1].size + x) * size for y in ys.taps for x in xs.taps]
        with code.loop(size, step=lanes) as offset:
            result[offset] = reduce(add, (dtype.load(tap + offset, lanes) for tap in taps))
        result += size
