"""Lowers the operations that draw random numbers. A seed gives the same ones in every run."""

from functools import partial

import numpy as np

from packwell.errors import InvalidParameter
from packwell.graph.ir import FLOAT32
from packwell.graph.lowering.builder import Builder
from packwell.graph.lowering.views import View


def random(b: Builder, shape: View, *, normal: int, dtype: str, seed: float | None = None) -> View:
    """Lower Random, which draws standard normal numbers, or uniform ones from 0 up to 1."""

    def draw(sizes: np.ndarray) -> np.ndarray:
        generator = _generator(seed)
        distribution = generator.standard_normal if normal else generator.random
        return np.asarray(distribution(sizes.tolist(), np.result_type(dtype, FLOAT32)))

    return b.compute_in_numpy(draw, [shape], shape.values(), np.dtype(dtype))


def multinomial(
    b: Builder, x: View, *, dtype: str, sample_size: int = 1, seed: float | None = None
) -> View:
    """Lower Multinomial, which draws `sample_size` classes for each row of logits."""
    if x.rank != 2 or not x.shape[1]:
        raise InvalidParameter(f"the input has shape {list(x.shape)}, and must be [batch, class]")
    draw = partial(_classes, sample_size, seed)
    shape = (x.shape[0], sample_size)
    return b.compute_in_numpy(draw, [x], shape, np.dtype(dtype), 1000 * x.shape[0])


def _classes(count: int, seed: float | None, logits: np.ndarray) -> list[np.ndarray]:
    totals = np.exp(logits - logits.max(1, keepdims=True), dtype=np.float64).cumsum(1)
    draws = _generator(seed).random((len(logits), count)) * totals[:, -1:]
    return [
        row[:-1].searchsorted(row_draws, "right")
        for row, row_draws in zip(totals, draws, strict=True)
    ]


def _generator(seed: float | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else int(np.float32(seed).view(np.uint32)))
