"""A thread-safe cache that keeps the items that were used most recently."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from packwell.locks import fork_safe_lock

Item = TypeVar("Item")


class LruCache(Generic[Item]):
    """Keeps the `size` items that were used last, each under an owner and a key.

    Owners are held weakly, so an owner's items are collected with it.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = fork_safe_lock()
        self._items: weakref.WeakKeyDictionary[object, dict[Hashable, Item]]
        self._items = weakref.WeakKeyDictionary()
        self._recency: OrderedDict[tuple[weakref.ref[object], Hashable], None] = OrderedDict()

    def get(self, owner: object, key: Hashable, build: Callable[[], Item]) -> Item:
        """Return the owner's item for `key`, and call `build` to make it if it is not kept.

        `build` runs outside the lock, so two threads may both build one item. It must not return
        None.
        """
        with self._lock:
            if (item := self._items.get(owner, {}).get(key)) is not None:
                self._recency.move_to_end((weakref.ref(owner), key))
                return item
        item = build()
        with self._lock:
            self._recency[weakref.ref(owner), key] = None
            self._items.setdefault(owner, {})[key] = item
            while len(self._recency) > self._size:
                oldest = next(iter(self._recency))
                reference, old_key = oldest
                if (old_owner := reference()) is not None:
                    self._items.get(old_owner, {}).pop(old_key, None)
                del self._recency[oldest]
        return item
