"""Lets a long job in any layer report its progress."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

Progress = Callable[[int, int, str], None]
"""A callback that takes the steps done, the steps in all, and a label for the current step."""


def reporting(
    items: Sequence[Item], progress: Progress | None, label: Callable[[Item], str]
) -> Iterator[Item]:
    """Yield `items`, and report to `progress` before each one and after the last."""
    for done, item in enumerate(items):
        if progress:
            progress(done, len(items), label(item))
        yield item
    if progress:
        progress(len(items), len(items), "")
