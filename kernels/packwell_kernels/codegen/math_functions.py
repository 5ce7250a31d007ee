"""Vector math on f32 values, by name. Epilogues and elementwise kernels share these functions."""

import math
from collections.abc import Callable, Sequence

from packwell_kernels.codegen.types import F32, I32
from packwell_kernels.codegen.values import Operand, Value

# Beside this number an f32 has a spacing of 1, so adding it rounds to nearest even.
ROUNDER = 1.5 * 2.0**23
_ROUNDER_BITS = 0x4B400000


def round_to_integer(x: Value) -> Value:
    """The nearest i32, ties to even, for magnitudes below 2**22."""
    return (x + ROUNDER).view(I32) - _ROUNDER_BITS


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return x.maximum(low).minimum(high)


def square_root(x: Value) -> Value:
    return x.emitter.intrinsic(f"llvm.sqrt.{x.type.suffix}", x.type, x)


def exp(x: Value) -> Value:
    power, fraction = _split_exponential(clamp(x, -104, 89))
    # In two halves, so that the ends of the range reach zero and infinity.
    half = power >> 1
    return (fraction + 1) * _power_of_two(half) * _power_of_two(power - half)


def decay(x: Value) -> Value:
    """exp(x) for an x that is not positive, in fewer instructions. It is 0 below -87.7."""
    return _two_to_the(x.maximum(-88.03), 1 / math.log(2))


def _two_to_the(x: Value, factor: float = 1) -> Value:
    """2 ** (x * factor), within 2e-7. The power must not round to less than -127, which gives 0."""
    rounded = x.multiply_add(factor, ROUNDER + 127)
    rest = x.multiply_add(factor, (ROUNDER + 127) - rounded)
    minimax = (1, 0.693146978, 0.24022242, 0.0555073376, 0.00967151657, 0.00132647369)
    return polynomial(rest, minimax) * (rounded.view(I32) << 23).view(F32)


def gelu(x: Value) -> Value:
    """Within 2e-7. The polynomial is a minimax fit to log2 of the normal distribution's tail."""
    size = abs(x).minimum(13.51)  # There the tail is 2 ** -127.
    fit = (
        -1,
        -1.15112768,
        -0.459001827,
        -0.0531052165,
        0.0078856759,
        -7.11012591e-4,
        2.65734659e-5,
    )
    return (-size).multiply_add(_two_to_the(polynomial(size, fit)), x.maximum(0))


def sigmoid(x: Value) -> Value:
    return 1 / _one_plus_exp(-x)


def silu(x: Value) -> Value:
    return x / _one_plus_exp(-x)


def tanh(x: Value) -> Value:
    power, fraction = _split_exponential((2 * abs(x)).minimum(20))
    scale = _power_of_two(power)
    exp_minus_one = fraction.multiply_add(scale, scale - 1)  # exact near zero
    return _with_sign(exp_minus_one / (exp_minus_one + 2), x)


def erf(x: Value) -> Value:
    # Abramowitz and Stegun 7.1.26, within 1.5e-7. Near zero the series is relatively closer.
    t = 1 / abs(x).multiply_add(0.3275911, 1)
    tail = polynomial(t, (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))
    series = [2 / math.sqrt(math.pi) * term for term in (1, -1 / 3, 1 / 10, -1 / 42)]
    far = _with_sign(1 - tail * exp(-(x * x)), x)
    return (abs(x) < 0.25).select(x * polynomial(x * x, series), far)


def hard_sigmoid(x: Value, slope: Operand, offset: Operand) -> Value:
    return clamp(x.multiply_add(slope, offset), 0, 1)


def _one_plus_exp(x: Value) -> Value:
    # The upper bound gives a power of 128, which is infinity.
    power, fraction = _split_exponential(clamp(x, -87, 88.5))
    return (fraction + 1).multiply_add(_power_of_two(power), 1)


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """Return (n, f) such that exp(x) = 2**n * (1 + f)."""
    rounded = x.multiply_add(1 / math.log(2), ROUNDER)
    power = rounded - ROUNDER
    coarse = 355 / 512  # log(2) in so few bits that its product with the power is exact
    rest = power.multiply_add(coarse - math.log(2), power.multiply_add(-coarse, x))
    taylor = [1 / math.factorial(degree) for degree in range(1, 7)]
    return rounded.view(I32) - _ROUNDER_BITS, rest * polynomial(rest, taylor)


def _power_of_two(power: Value) -> Value:
    return ((power + 127) << 23).view(F32)


def _with_sign(magnitude: Value, x: Value) -> Value:
    return x.emitter.intrinsic(f"llvm.copysign.{x.type.suffix}", x.type, magnitude, x)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate by Horner's rule. The coefficients start at the lowest degree."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": lambda x, addend: x + addend,
    "mul": lambda x, factor: x * factor,
    "affine": lambda x, factor, addend: x.multiply_add(factor, addend),
    "relu": lambda x: x.maximum(0),
    "clamp": clamp,
    "prelu": lambda x, slope: (x < 0).select(x * slope, x),
    "hard_sigmoid": hard_sigmoid,
    "hard_swish": lambda x: x * hard_sigmoid(x, 1 / 6, 0.5),
    "sigmoid": sigmoid,
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": lambda x: x * sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)),
    "tanh": tanh,
    "exp": exp,
    "erf": erf,
}
"""Each takes the value, then its constants."""
