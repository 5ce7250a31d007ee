"""Holds the texts or pictures of one call, and hands them to runs of a bounded size.

Any run may also take those of other calls, if their models have the same trunk.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from packwell.errors import TooLarge
from packwell.formats.huggingface.items import Item
from packwell.models.stages import passes_through_trunk
from packwell.operators import Budget
from packwell.tasks.folder_model import FolderModel, run_items


class Feed:
    """Numbered items for models that compute their first block as one, and the outputs so far.

    An item is made only when its run comes up, since a picture's takes much memory.
    """

    def __init__(
        self, models: Sequence[FolderModel], items: Iterable[tuple[int, Item]], count: int
    ) -> None:
        self.models, self.left = models, count
        self.merge_key: Hashable = models[0].stages.trunk_key if models[0].stages else object()
        self.passes = passes_through_trunk([each.stages for each in models if each.stages])
        """How many times an item counts in a run, for the upper blocks in which models differ."""
        self._items = iter(items)
        self._next: tuple[int, Item] | None = None
        self._rows: list[dict[int, np.ndarray]] = [{} for _ in models]

    def peek(self) -> Item:
        """Return the next item. Some must be `left`."""
        self._next = self._next or next(self._items)
        return self._next[1]

    def pop(self) -> tuple[int, Item]:
        """Take the next item, with its number."""
        taken, self._next = self._next or next(self._items), None
        self.left -= 1
        return taken

    def keep(self, model: int, number: int, rows: np.ndarray) -> None:
        self._rows[model][number] = rows

    def outputs(self, model: int) -> list[np.ndarray]:
        """Return each item's rows for one of the `models`, once all have run."""
        rows = self._rows[model]
        return [rows[number] for number in range(len(rows))]


class Share(NamedTuple):
    """A call's items in one run, with their feeds and numbers, and their `size` in tokens."""

    items: list[tuple[Feed, int, Item]]
    size: int

    @property
    def rows(self) -> int:
        return len(self.items)


class Workload:
    """A call's feeds, for runs of up to `capacity` tokens. A run takes at least one item."""

    def __init__(self, feeds: Iterable[Feed], capacity: int) -> None:
        self._feeds, self.capacity = [feed for feed in feeds if feed.left], capacity

    @property
    def is_done(self) -> bool:
        """Whether every item has been taken."""
        return not self._feeds

    @property
    def merge_key(self) -> Hashable:
        """Equal for workloads whose next items can share a run."""
        return self._feeds[0].merge_key

    def take(self, room: int, first: Share | None) -> Share | None:
        """Take what fits in `room`, for a new run or for one that another's share has begun."""
        key, size = self.merge_key, 0
        items: list[tuple[Feed, int, Item]] = []
        leading = first.items[0][2] if first else self._feeds[0].peek()
        for feed in self._feeds:
            model = feed.models[0]
            while feed.left and feed.merge_key == key and feed.peek().shape == leading.shape:
                # An export pads its texts to the first, which is the longest.
                tokens = round(feed.passes * (feed.peek() if model.stages else leading).tokens)
                if (first or items) and (size + tokens > room or not model.takes_batches):
                    break
                items.append((feed, *feed.pop()))
                size += tokens
            if feed.left and feed.merge_key == key:
                break
        self._feeds = [feed for feed in self._feeds if feed.left]
        return Share(items, size) if items else None

    def run(self, shares: Sequence[Share], budget: Budget) -> None:
        """Compute these shares together, whichever workloads they are of."""
        self._run_items([each for share in shares for each in share.items], budget)

    def run_alone(self, budget: Budget) -> None:
        """Compute all that is left."""
        while not self.is_done and (share := self.take(self.capacity, None)):
            self.run([share], budget)

    def _run_items(self, items: Sequence[tuple[Feed, int, Item]], budget: Budget) -> None:
        pairs = [(model, item) for feed, _, item in items for model in feed.models]
        try:
            outputs = iter(run_items(pairs, budget, self.capacity))
        except TooLarge:  # No caller chose the size of this run, so only one item can be at fault.
            if not (half := len(items) // 2):
                raise
            self._run_items(items[:half], budget)
            self._run_items(items[half:], budget)
            return
        for feed, number, _ in items:
            for model in range(len(feed.models)):
                feed.keep(model, number, next(outputs))
