"""The sine and the cosine of f32 vectors, for angles of any size."""

import math

from packwell_kernels.codegen.builder import FunctionBuilder, Variable
from packwell_kernels.codegen.math_functions import clamp, polynomial
from packwell_kernels.codegen.types import F32, F64, I32, I64, Type
from packwell_kernels.codegen.values import Value

_ROUNDER = 1.5 * 2.0**52  # Adding it rounds an f64 to a whole number.
_LARGE_ANGLE = 2.0**22  # Below it, subtracting a multiple of pi in f64 loses nothing that matters.

# 1 / pi in pieces of 28 bits, so that the product of one and any f32 is exact in f64. They reach
# 68 bits below the point in the product with the largest f32.
_INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820F
_PIECES = [((_INVERSE_PI >> (196 - end)) & 0xFFFFFFF) / 2**end for end in range(28, 197, 28)]


def sine(x: Value, half_turns: float = 0) -> Value:
    """Return sin(x + pi * half_turns)."""
    code = x.emitter
    assert isinstance(code, FunctionBuilder)
    angle, is_large = Variable(x.to(F64)), abs(x) >= _LARGE_ANGLE
    with code.rarely(is_large.view(Type("u", x.type.lanes)).differs(0)):
        angle.value = is_large.select(_without_whole_turns(x.to(F64)), angle.value)
    rounded = angle.value.multiply_add(1 / math.pi, half_turns) + _ROUNDER
    turns = (rounded - _ROUNDER) - half_turns
    # sin(math.pi) is the part of pi that a double lacks.
    rest = turns.multiply_add(-math.sin(math.pi), turns.multiply_add(-math.pi, angle.value)).to(F32)
    taylor = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
    result = clamp(rest * polynomial(rest * rest, taylor), -1, 1)
    return (result.view(I32) ^ (rounded.view(I64).to(I32) << 31)).view(F32)


def _without_whole_turns(x: Value) -> Value:
    """Reduce an f32's value to within pi of 0, as Payne and Hanek do. An infinity gives NaN."""
    half_turns = x - x
    for piece in _PIECES:
        half_turns += _less_nearest_even(abs(x) * piece)
        half_turns -= (half_turns + 2 * _ROUNDER) - 2 * _ROUNDER
    return (x < 0).select(-half_turns, half_turns) * math.pi


def _less_nearest_even(x: Value) -> Value:
    """Subtract an even number from an f64 that is not negative, to leave at most 1 either way."""
    # Adding this rounds to a multiple of 2, and a larger number is one already.
    all_even = 2.0**53
    return (x >= all_even).select(0, x - ((x + all_even) - all_even))
