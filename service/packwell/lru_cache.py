"""Keeps recent plans, so that a shape is planned once. Each model has one, as has each worker."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from packwell.locks import fork_safe_lock

Plan = TypeVar("Plan")


class LruCache(Generic[Plan]):
    """Keeps the `size` plans last used. It holds owners weakly, and their plans go with them."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = fork_safe_lock()
        self._plans: weakref.WeakKeyDictionary[object, dict[Hashable, Plan]]
        self._plans = weakref.WeakKeyDictionary()
        self._recency: OrderedDict[tuple[weakref.ref[object], Hashable], None] = OrderedDict()

    def get(self, owner: object, key: Hashable, build: Callable[[], Plan]) -> Plan:
        with self._lock:
            if (plan := self._plans.get(owner, {}).get(key)) is not None:
                self._recency.move_to_end((weakref.ref(owner), key))
                return plan
        plan = build()
        with self._lock:
            self._recency[weakref.ref(owner), key] = None
            self._plans.setdefault(owner, {})[key] = plan
            while len(self._recency) > self._size:
                reference, old_key = oldest = next(iter(self._recency))
                if (old_owner := reference()) is not None:
                    self._plans.get(old_owner, {}).pop(old_key, None)
                del self._recency[oldest]
        return plan
