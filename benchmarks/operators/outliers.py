"""Times Winograd's method on inputs with outliers, beside the direct method on the same layer."""

import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np

import packwell as pw
from benchmarks.timing import print_table
from packwell_kernels.conv import dense

_LAYERS = ((8, 96), (16, 96), (64, 56), (128, 28), (256, 14), (512, 7))  # channels, image side
_SECONDS = 0.5

# The rows and columns to fill, and with what.
_INPUTS: dict[str, tuple[slice, float]] = {
    "Ordinary": (slice(0), 0),
    "One 1e9": (slice(3, 4), 1e9),
    "NaN in every tile": (slice(None, None, 4), np.nan),
    "1e9 in every tile": (slice(None, None, 4), 1e9),
    "All -3.4e38": (slice(None), -3.4e38),
}


def _ratio(first: Callable[[], object], second: Callable[[], object]) -> float:
    """Return the best CPU time of the first call over that of the second. They take turns."""
    best, end = [np.inf, np.inf], time.thread_time() + _SECONDS
    while time.thread_time() < end:
        for position, call in enumerate((first, second)):
            call()  # This brings its weights back into the cache.
            started = time.thread_time()
            call()
            best[position] = min(best[position], time.thread_time() - started)
    return float(best[0] / best[1])


def main() -> None:
    rng = np.random.default_rng(0)
    pool = pw.ThreadPool(1)
    rows = []
    for channels, side in _LAYERS:
        weights = rng.standard_normal((channels, 3, 3, channels), np.float32) / channels
        shape = 1, side, side, channels
        winograd = pw.Convolution2D(weights, padding=1).setup(shape, pool=pool)
        with mock.patch.object(dense, "_CHOICES", ()):
            direct = pw.Convolution2D(weights, padding=1).setup(shape, pool=pool)
        assert (winograd.path, direct.path) == ("winograd", "igemm")
        row, y = [f"{channels} channels, {side} x {side}"], np.empty(shape, np.float32)
        for places, value in _INPUTS.values():
            x = np.maximum(rng.standard_normal(shape, np.float32), 0)
            x[:, places, places] = value
            calls = (partial(plan.run, x, out=y) for plan in (winograd, direct))
            row.append(f"{_ratio(*calls):.2f}")
        rows.append(row)
    print("\nA 3 x 3 convolution on one thread: its time over that of the direct method\n")
    print_table(["Layer", *_INPUTS], rows)


if __name__ == "__main__":
    main()
