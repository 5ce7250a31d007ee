"""Cuts a list of inputs into runs of a bounded size."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

_PIXELS_PER_TOKEN = 16 * 16  # as in a patch of ViT


def text_runs(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Yield the indices of each run. Texts of like length run together, to save padding.

    A run holds one text, or as many as stay within `max_tokens` when padded to the longest.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        count = max(max_tokens // lengths[order[start]], 1)
        yield order[start : start + count]
        start += count


def picture_runs(pictures: Iterable[np.ndarray], max_tokens: int) -> Iterator[np.ndarray]:
    """Stack neighbours of one shape. Pictures are taken only as their run comes up."""
    run: list[np.ndarray] = []
    for picture in pictures:
        tokens = (len(run) + 1) * picture[0].size // _PIXELS_PER_TOKEN
        if run and (picture.shape != run[0].shape or tokens > max_tokens):
            yield np.stack(run)
            run = []
        run.append(picture)
    if run:
        yield np.stack(run)
