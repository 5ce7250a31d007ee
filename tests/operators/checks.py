"""Random tensors, and runs against guard pages."""

from contextlib import suppress

import numpy as np

import packwell as pw
from tests.support.guard import guarded, poisoned, run_with_guarded_scratch

TYPES = {"f32": np.float32, "f16": np.float16, "qs8": np.int8, "qu8": np.uint8}
TOLERANCES = {"f32": 1e-4, "f16": 2e-3, "qs8": 0, "qu8": 0}  # of the output's range


def random_tensor(rng, shape, dtype):
    if dtype in ("f32", "f16"):
        return rng.uniform(-1, 1, shape).astype(TYPES[dtype])
    limits = np.iinfo(TYPES[dtype])
    return rng.integers(limits.min, limits.max, shape, TYPES[dtype], endpoint=True)


def widened(x, pixel_stride, axis=-1):
    """`x` with unused channels after its own, which must not reach the output."""
    shape = list(x.shape)
    shape[axis] = max(0, (pixel_stride or 0) - shape[axis])
    return np.concatenate([x, poisoned(shape, x.dtype)], axis)


def guarded_runs(operator, inputs, pools, **options):
    """The outputs on each pool, and of each plan again with its scratch guarded as well."""
    for number, pool in enumerate(pools):
        with suppress(pw.Error):  # So that what runs is a plan that was made for another shape.
            other = np.add(inputs[0].shape, np.array([1, 9, 30, 0])[-inputs[0].ndim :])
            operator.setup(other, pool=pool, **options)
        plan = operator.setup(inputs[0].shape, pool=pool, **options)
        for through_pool in (True, False):
            at_end = through_pool == bool(number)
            given = [guarded(x, at_end) for x in inputs]
            out = [guarded(poisoned(spec.shape, spec.dtype), at_end) for spec in plan.outputs]
            if through_pool:
                plan.run(*given, out=tuple(out) if len(out) > 1 else out[0])
            else:
                run_with_guarded_scratch(plan._program, given + out)
            yield out


def assert_matches(actual, expected, tolerance, span=None, axis=-1):
    """The first channels are right, and any others untouched."""
    used, unused = np.split(actual, [expected.shape[axis]], axis)
    assert used.shape == expected.shape
    assert unused.tobytes() == poisoned(unused.shape, unused.dtype).tobytes()
    allowed = tolerance and tolerance * (span or value_range(expected))
    if not (np.isfinite(expected).all() and (np.abs(used - expected) <= allowed).all()):
        np.testing.assert_allclose(used.astype(np.float64), expected, rtol=0, atol=allowed)


def value_range(values):
    """A few outputs may all lie close together, so the range takes in zero and one input's size."""
    return max(values.max(initial=0) - values.min(initial=0), 1 if values.size < 16 else 0)
