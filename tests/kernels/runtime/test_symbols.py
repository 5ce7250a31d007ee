"""A traced computation gives Python's own results at other inputs, or fails a guard."""

import math
import operator

import numpy as np
import pytest

from packwell_kernels.runtime import symbols as s
from packwell_kernels.runtime.program import Block, Table
from packwell_kernels.runtime.reshape import Reshaper, Template

OPERATIONS = [
    *[operator.add, operator.sub, operator.mul, s.minimum, s.maximum] * 2,
    *(operator.lt, operator.ge, operator.eq, operator.ne),
    lambda x, y: s.both(x > 0, y > 1) + s.either(x < y, y == 6),
    lambda x, y: x // y if y else x,
    lambda x, y: x % y if y else abs(x),
    lambda x, y: x * y // y if y else 0,
    lambda x, y: s.select(x > y, x - y, 7),
    lambda x, y: x if x < y else y + 1,
    lambda x, y: s.to_integer(s.floor(s.single(s.single(x) * s.single(0.7)))),
    lambda x, y: s.to_integer(s.ceil(s.square_root(abs(x)) / 3 - y)),
]


def compute(seed, inputs):
    rng, values = np.random.default_rng(seed), [*inputs, 0, 1, -1, 6, 2**40]
    for _ in range(12):
        operation = OPERATIONS[rng.integers(len(OPERATIONS))]
        values.append(operation(*(values[n] for n in rng.integers(len(values), size=2))))
    return [s.select(abs(value) < 2**62, value, 0) for value in values[-12:]]


def traced(hints, function):
    with s.Trace(hints) as trace:
        return Reshaper(Template(trace), function(trace.inputs))


def test_random_arithmetic():
    admitted = 0
    for seed in range(300):
        hints, *others = np.random.default_rng(seed).integers(-20, 50, (6, 3)).tolist()
        reshaper = traced(hints, lambda inputs, seed=seed: compute(seed, inputs))
        assert reshaper.frame(hints).results == compute(seed, hints)
        for inputs in others:
            if frame := reshaper.frame(inputs):
                admitted += 1
                assert frame.results == compute(seed, inputs), seed
    assert admitted > 750


def test_an_overflow_fails_like_a_guard():
    reshaper = traced([3, 4], lambda sizes: [math.prod(sizes)])
    assert reshaper.frame([2**31, 2**31]).results == [2**62]
    assert reshaper.frame([2**32, 2**31]) is None


def test_equal_polynomials_are_one_symbol():
    a, b = s.Trace([3, 5]).inputs
    assert (a + 2) * b - 2 * b is b * a
    assert a * b * 384 // (b * a) == 384
    assert s.is_static(a * b * 384 // (b * a), (a + 1) - a)


def test_only_a_yes_of_holds_is_guarded():
    assert traced([2, 3], lambda n: [s.holds(n[0] == n[1])]).frame([4, 4]).results == [0]
    assert traced([2, 2], lambda n: [s.holds(n[0] == n[1])]).frame([4, 5]) is None


@pytest.mark.parametrize("dtype", ["i8", "i4", "u1", "f4", "f8"])
def test_tables(dtype):
    with s.Trace([2]) as trace:
        (length,), template = trace.inputs, Template(trace)
        template.table_offset(Table(length, np.dtype(dtype), lambda n: n * 2 + length))
        reshaper = Reshaper(template)
    table = reshaper.frame([50]).programs()[1].view(dtype)
    assert table[:50].tolist() == list(range(50, 150, 2))


def test_blocks_that_are_in_use_together_never_overlap():
    rng = np.random.default_rng(0)
    with s.Trace([1] * 60) as trace:
        blocks = [Block(size, n // 2, n // 2 + n * 7 % 5) for n, size in enumerate(trace.inputs)]
        reshaper = Reshaper(Template(trace, blocks))
    for sizes in (rng.choice([0, 1, 64, 1000, 5000], (20, 60))).tolist():
        frame = reshaper.frame(sizes)
        owner_until = np.full(frame.arena_bytes, -1)
        for block, start, size in zip(blocks, frame.block_offsets, sizes, strict=False):
            assert start % 64 == 0
            assert (owner_until[start : start + size] < block.first).sum() == size
            owner_until[start : start + size] = block.last
        assert frame.arena_bytes < sum(sizes) / 2
