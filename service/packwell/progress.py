"""How long jobs of any layer report their progress."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

Progress = Callable[[int, int, str], None]
"""Takes the steps done, the steps in all, and what is being worked on."""


def reporting(
    items: Sequence[Item], progress: Progress | None, label: Callable[[Item], str]
) -> Iterator[Item]:
    """Iterate over `items`, telling `progress` of each."""
    for done, item in enumerate(items):
        if progress:
            progress(done, len(items), label(item))
        yield item
    if progress:
        progress(len(items), len(items), "")
