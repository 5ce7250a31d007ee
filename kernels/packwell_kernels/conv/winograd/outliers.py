"""Finds the outputs of a tile that Winograd's method would get wrong.

The method mixes all the pixels of a tile, and relies on those outside an output's window to cancel.
What is left of them is a rounding error in proportion to the whole tile. So each window is compared
with its tile by their energy, the sum of the squares of their inputs. Only the tile's own pixels
decide, so a result does not depend on how an image is divided among threads.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.types import BOOL, F32, I32, I64, U16, U32, Type
from packwell_kernels.codegen.values import Value
from packwell_kernels.conv.winograd.schemes import Scheme
from packwell_kernels.datatypes import DataType

# A verdict is a word for each tile. It is 0 if the transforms give all of the tile's outputs.
# Otherwise it has three masks, from these bits on, in which bit `MASK_SIDE * y + x` is an output.
MASK_SIDE = 4
DIRECT = 0  # The output must be computed by the direct method.
ZERO = 16  # Its window holds only zeros, so its sum is 0.
NAN = 32  # Its window holds a NaN, so its sum is NaN.
UNTRANSFORMED = 1 << 48  # The masks cover the whole tile, which needs no transform and no product.
UNIFORM = 1 << 49  # All its pixels are the same, so one output's sums serve the others too.

# How many times a window's energy its tile may have; on even data it has 2 to 4 times. The error
# grows with the square root, and starts far higher where the transformed weights are f16.
_LARGEST_RATIOS = {"f32": 2.0**10, "f16": 2.0**5}
# Between these energies no square that matters underflows, and no transformed sum overflows.
_LEAST_ENERGY, _MOST_ENERGY = 2.0**-100, 2.0**110


class QuickCheck:
    """Clears most tiles while their pixels are loaded for the transform, at a multiply-add each.

    The pixels that the windows of 2 x 2 outputs share are a lower bound on each one's energy.
    """

    def __init__(self, code: FunctionBuilder, scheme: Scheme, dtype: DataType, lanes: int) -> None:
        self._code, self._ratio = code, _LARGEST_RATIOS[dtype.name]
        firsts = range(0, scheme.outputs, 2)
        self._groups = list(product(firsts, firsts))
        self._group_of = {
            pixel: first
            for first in firsts
            for pixel in range(min(first + 1, scheme.outputs - 1), first + scheme.taps)
        }
        zero = code.constant(F32 * lanes, 0)
        self._shared = {group: Variable(zero) for group in self._groups}
        self._others = [Variable(zero), Variable(zero)]  # Two, so that neither waits for the last.

    def add(self, y: int, x: int, pixel: Value) -> None:
        """Count one vector of the channels of the tile's pixel (y, x)."""
        if y in self._group_of and x in self._group_of:
            energy = self._shared[self._group_of[y], self._group_of[x]]
        else:
            energy = self._others[x % 2]
        energy.value = pixel.multiply_add(pixel, energy.value)

    def passes(self, rows: Value, columns: Value) -> Value:
        """Return whether the verdict is surely 0, if so many rows and columns are needed."""
        shared = [energy.value for energy in self._shared.values()]
        total = _sum(_four_lanes(_sum([*shared, *(each.value for each in self._others)])))
        # The margin keeps rounding from clearing a tile that `judge_tile` would not.
        is_safe = _is_safe(_lane_sums(shared), total * 1.01, self._ratio, 2 * _LEAST_ENERGY)
        groups = (self._groups * 4)[:4]
        return _mask(_is_needed(self._code, groups, rows, columns) & ~is_safe).equals(0)


def judge_tile(
    code: FunctionBuilder,
    scheme: Scheme,
    dtype: DataType,
    lanes: int,
    channels: Value,
    pixel_at: Callable[[Value, int], Value],
    rows: Value,
    columns: Value,
) -> Value:
    """Return a tile's verdict. `pixel_at(y, x)` is the address of one of its pixels."""
    outputs = list(product(range(MASK_SIDE), range(MASK_SIDE)))
    used = rows.minimum(scheme.outputs), columns.minimum(scheme.outputs)
    needed = _mask(_is_needed(code, outputs, *used))
    verdict = Variable((needed << DIRECT) | UNTRANSFORMED)
    # One huge value settles it, as throughout a region that is filled with the lowest float.
    sample = pixel_at(code.index(1), 1).pointer(F32)[0]
    is_huge = sample * sample >= _MOST_ENERGY
    with code.when(is_huge), code.when(_is_uniform(code, scheme, lanes, channels, pixel_at)):
        verdict.value |= UNIFORM
    with code.when(~is_huge):
        window_sums = partial(_window_sums, code, scheme, lanes, channels, pixel_at)
        windows, total = window_sums(lambda x, energy: x.multiply_add(x, energy))
        zeros = Variable(needed & _mask(windows.equals(0)))
        with code.when(zeros.value.differs(0)):  # The squares of faint inputs are 0 too.
            magnitudes, _ = window_sums(lambda x, magnitude: magnitude + abs(x))
            zeros.value &= _mask(magnitudes.equals(0))
        zero, nan = zeros.value, needed & _mask(windows.is_nan())
        computed = needed & ~(zero | nan)
        is_safe = _is_safe(windows, total, _LARGEST_RATIOS[dtype.name], _LEAST_ENERGY)
        unsafe = computed & ~_mask(is_safe)
        # With few safe outputs, the transforms take longer than computing those directly too.
        safe_count = code.intrinsic("llvm.ctpop.i64", I64, computed & ~unsafe)
        repays = (unsafe.equals(0) & computed.differs(0)) | (safe_count >= scheme.cost_in_outputs)
        direct = repays.select(unsafe << DIRECT, (computed << DIRECT) | UNTRANSFORMED)
        verdict.value = direct | (zero << ZERO) | (nan << NAN)
    return verdict.value


def _is_uniform(
    code: FunctionBuilder,
    scheme: Scheme,
    lanes: int,
    channels: Value,
    pixel_at: Callable[[Value, int], Value],
) -> Value:
    """Return whether every pixel of a tile has the bits of its first."""
    y, is_alike = Variable(code.index(0)), Variable(code.constant(BOOL, 1))
    with code.repeat(lambda: is_alike.value & (y.value < scheme.inputs)):
        differences = Variable(code.constant(U32 * lanes, 0))
        with code.vectors(channels, lanes) as channel:
            first = (pixel_at(code.index(0), 0).pointer(U32) + channel).load(lanes)
            for x in range(scheme.inputs):
                differences.value |= first ^ (pixel_at(y.value, x).pointer(U32) + channel).load(
                    lanes
                )
        is_alike.value = _mask(differences.value.differs(0)).equals(0)
        y.value += 1
    return is_alike.value


def _window_sums(
    code: FunctionBuilder,
    scheme: Scheme,
    lanes: int,
    channels: Value,
    pixel_at: Callable[[Value, int], Value],
    accumulate: Callable[[Value, Value], Value],
) -> tuple[Value, Value]:
    """Sum a term of each input by window, in the order of a mask's bits, and over the tile.

    `accumulate(x, total)` adds the terms of a vector of inputs to a total.
    """
    by_row, zero = code.stack(F32, MASK_SIDE * scheme.inputs), code.constant(F32 * lanes, 0)
    total = Variable(zero)
    with code.loop(scheme.inputs) as y:
        by_pixel = [Variable(zero) for _ in range(scheme.inputs)]
        with code.vectors(channels, lanes) as channel:
            for x, each in enumerate(by_pixel):
                inputs = (pixel_at(y, x).pointer(F32) + channel).load(lanes)
                each.value = accumulate(inputs, each.value)
        pixels = [each.value for each in by_pixel]
        total.value += _sum(pixels)
        across = [_sum(pixels[x : x + scheme.taps]) for x in range(scheme.outputs)]
        by_row[MASK_SIDE * y] = _lane_sums(across)
    rows = [(by_row + MASK_SIDE * y).load(MASK_SIDE) for y in range(scheme.inputs)]
    windows = [_sum(rows[y : y + scheme.taps]) for y in range(scheme.outputs)]
    a, b, c, d = (windows * MASK_SIDE)[:MASK_SIDE]
    in_order = a.shuffle(range(8), b).shuffle(range(16), c.shuffle(range(8), d))
    return in_order, _sum(_four_lanes(total.value))


def _is_safe(windows: Value, total: Value, ratio: float, least: float) -> Value:
    """Return for each window whether its tile, of energy `total`, leaves its sums accurate."""
    needed = (total * (1 / ratio)).maximum(least)
    return windows >= (total < _MOST_ENERGY).select(needed, float("nan"))


def _is_needed(
    code: FunctionBuilder, outputs: Sequence[tuple[int, int]], rows: Value, columns: Value
) -> Value:
    ys, xs = (code.constant(I32 * len(outputs), each) for each in zip(*outputs, strict=True))
    return (ys < rows.to(I32)) & (xs < columns.to(I32))


def _mask(flags: Value) -> Value:
    """Return a word that has a bit for each lane."""
    assert flags.type.lanes <= U16.bits
    return flags.view(Type("u", flags.type.lanes)).to(I64)


def _sum(terms: Sequence[Value] | Value) -> Value:
    """Add up several values, or the lanes of one."""
    return (
        terms.reduced(Value.__add__) if isinstance(terms, Value) else reduce(Value.__add__, terms)
    )


def _four_lanes(x: Value) -> Value:
    """Add a vector's lanes up to four, which keeps their sum."""
    lanes = x.type.lanes
    quarters = (
        [min(lane, lanes) for lane in range(start, start + 4)] for start in range(0, lanes, 4)
    )
    return _sum([x.shuffle(quarter, x.like(0)) for quarter in quarters])


def _lane_sums(vectors: Sequence[Value]) -> Value:
    """Return four lanes: the sums of up to four vectors, which repeat to fill them."""

    def paired(first: Value, second: Value) -> Value:
        return first.shuffle([0, 2, 4, 6], second) + first.shuffle([1, 3, 5, 7], second)

    a, b, c, d = ([*map(_four_lanes, vectors)] * 4)[:4]
    return paired(paired(a, b), paired(c, d))
