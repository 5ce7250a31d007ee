"""The kernels that transform the tiles of an input, and their sums back into outputs."""

from collections.abc import Sequence
from functools import partial
from typing import Generic, NamedTuple

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.compiler import generated
from packwell_kernels.codegen.math_functions import clamp
from packwell_kernels.codegen.types import F32, I64
from packwell_kernels.codegen.values import Value
from packwell_kernels.conv.winograd.outliers import UNTRANSFORMED, QuickCheck, judge_tile
from packwell_kernels.conv.winograd.schemes import Scheme
from packwell_kernels.datatypes import DataType
from packwell_kernels.gemm.epilogue import Epilogue
from packwell_kernels.runtime.program import CACHE_LINE, Word


class Tiles(NamedTuple, Generic[Word]):
    """The kernels' first argument: a block of tiles, and the matrices [point, tile, channel]."""

    height: Word
    width: Word
    channels: Word
    matrices: Word
    point_bytes: Word
    tile_bytes: Word
    image: Word
    row_bytes: Word
    pixel_bytes: Word
    verdicts: Word  # a word for each tile: see outliers.py


class OutputArguments(NamedTuple, Generic[Word]):
    """The second argument of the kernels that store outputs."""

    top: Word  # the block's corner, counted from the first output that lies in the result
    left: Word
    rows: Word  # the outputs that lie in the result
    columns: Word
    scales: Word
    biases: Word
    constants: Word
    constants_pitch: Word
    residual_distance: Word  # bytes from the result
    listed: Word  # the Output records of `finish_outputs`
    listed_count: Word


@partial(generated, arity=3)
def transform_input(code: FunctionBuilder, scheme: Scheme, dtype: DataType, lanes: int) -> None:
    """Transform and judge a block of tiles.

    The further arguments are the rows and the columns of outputs from the block's corner on.
    """
    _, rows_left, columns_left = code.arguments
    tiles, side = code.record(Tiles[Value], code.arguments[0]), range(scheme.inputs)
    halfway = code.stack(F32, scheme.inputs**2 * lanes, CACHE_LINE)
    verdict = Variable(code.index(0))

    def transform(corner: Value, row: Value, check: QuickCheck) -> None:
        for y in side:
            line = corner + tiles.row_bytes * y
            pixels = [(line + tiles.pixel_bytes * x).pointer(F32).load(lanes) for x in side]
            for x, pixel in enumerate(pixels):
                check.add(y, x, pixel)
            for x, value in enumerate(scheme.transform_inputs(pixels)):
                halfway[(x * scheme.inputs + y) * lanes] = value
            code.compiler_barrier()
        with code.loop(scheme.inputs) as column:
            start = column * scheme.inputs
            values = [(halfway + (start + y) * lanes).load(lanes) for y in side]
            first = row + start * tiles.point_bytes
            for y, value in enumerate(scheme.transform_inputs(values)):
                (first + tiles.point_bytes * y).pointer(F32).store(value)

    with code.loop(tiles.height) as down, code.loop(tiles.width) as across:
        top, left = down * scheme.outputs, across * scheme.outputs
        tile = down * tiles.width + across
        corner = tiles.image + top * tiles.row_bytes + left * tiles.pixel_bytes
        used = rows_left - top, columns_left - left

        def pixel_at(y: Value, x: int) -> Value:
            return corner + y * tiles.row_bytes + x * tiles.pixel_bytes

        def judge() -> None:
            verdict.value = judge_tile(code, scheme, dtype, lanes, tiles.channels, pixel_at, *used)

        # After a tile that needed no transform, the next probably needs none either.
        is_judged = verdict.value >= UNTRANSFORMED
        verdict.value = code.index(0)
        with code.when(is_judged):
            judge()
        with code.when(verdict.value < UNTRANSFORMED):
            check, row = QuickCheck(code, scheme, dtype, lanes), tile * tiles.tile_bytes
            with code.vectors(tiles.channels, lanes) as channel:
                transform(corner + 4 * channel, tiles.matrices + row + 4 * channel, check)
            with code.when(~is_judged & ~check.passes(*used)):
                judge()
        tiles.verdicts.pointer(I64)[tile] = verdict.value


@partial(generated, arity=2)
def transform_output(code: FunctionBuilder, scheme: Scheme, lanes: int, epilogue: Epilogue) -> None:
    """Transform the sums of a block's tiles, apply the epilogue, and store the outputs."""
    tiles, side = code.record(Tiles[Value], code.arguments[0]), range(scheme.inputs)
    finish, stored = code.record(OutputArguments[Value], code.arguments[1]), epilogue.dtype.stored
    # Only a power of two of lanes moves in one instruction. The sums end in spare rows to read.
    padded = 1 << (lanes - 1).bit_length()
    halfway = code.stack(F32, scheme.inputs * scheme.outputs * padded, CACHE_LINE)

    def transform(
        row: Value, corner: Value, channel: Value, ys: Sequence[Value], inside: Value
    ) -> None:
        for x in side:
            column = []
            for _ in side:
                column.append(row.pointer(F32).load(padded))
                row += tiles.point_bytes
            for down, value in enumerate(scheme.transform_sums(column)):
                halfway[(x + down * scheme.inputs) * padded] = value
        scale, bias = (
            (table.pointer(F32) + channel).load(lanes) for table in (finish.scales, finish.biases)
        )
        constant = finish.constants.pointer(F32) + channel
        constants = epilogue.load_constants(constant, finish.constants_pitch, lanes, code.index(0))
        with code.loop(ys[1], start=ys[0]) as y:
            sums = [(halfway + (y * scheme.inputs + x) * padded).load(padded) for x in side]
            line = corner + y * tiles.row_bytes + stored.size * channel
            for across, total in enumerate(scheme.transform_sums(sums)):
                with code.when((inside & (1 << across)).differs(0)):
                    pixel = line + across * tiles.pixel_bytes
                    residual = partial(
                        (pixel + finish.residual_distance).pointer(stored).load, lanes
                    )
                    value = total.shuffle(range(lanes)).multiply_add(scale, bias)
                    pixel.pointer(stored).store(epilogue.apply(value, constants, residual))

    def within(first: Value, count: Value) -> tuple[Value, Value]:
        """Return the range of a tile's outputs, from `first` on, that lie below `count`."""
        return clamp(-first, 0, scheme.outputs), clamp(count - first, 0, scheme.outputs)

    with code.loop(tiles.height) as down, code.loop(tiles.width) as across:
        top, left = down * scheme.outputs, across * scheme.outputs
        tile = down * tiles.width + across
        corner = tiles.image + top * tiles.row_bytes + left * tiles.pixel_bytes
        ys, xs = within(finish.top + top, finish.rows), within(finish.left + left, finish.columns)
        inside = (code.index(-1) << xs[0]) & ~(code.index(-1) << xs[1])  # a bit for each column
        with (
            code.when(tiles.verdicts.pointer(I64)[tile] < UNTRANSFORMED),
            code.vectors(tiles.channels, lanes) as channel,
        ):
            row = tiles.matrices + tile * tiles.tile_bytes + 4 * channel
            transform(row, corner, channel, ys, inside)
