"""Holds each key to its `requests_per_second`, over all of a server's workers."""

import math
import time

from packwell.errors import RateLimited
from packwell.shared_table import SharedLock, SharedTable

_MOST_KEYS = 1 << 20
_NAME_BYTES = 128
_USED, _AT_NS = range(2)
_REQUEST = 10**9  # A bucket counts in billionths of a request.


class RateLimiter:
    """Keeps a token bucket for each key in shared memory. Make it before the workers are forked.

    A bucket holds one second's requests, and at least one. A refused request takes nothing from it.
    """

    def __init__(self, workers: int = 1) -> None:
        self._lock = SharedLock(shared=workers > 1)
        self._buckets = SharedTable(_MOST_KEYS, 2, _NAME_BYTES)
        self._known: dict[str, memoryview] = {}

    def take(self, key: str, rate: float) -> None:
        """Count one request of a key, or raise `RateLimited`."""
        size = int(max(1, rate) * _REQUEST)
        with self._lock:
            if (bucket := self._known.get(key)) is None:  # No row is ever removed.
                bucket = self._known[key] = self._buckets[self._buckets.add(key)]
            now = time.monotonic_ns()
            # The bound matters once a key's rate has been lowered.
            used = max(0, min(bucket[_USED], size) - int((now - bucket[_AT_NS]) * rate)) + _REQUEST
            if used <= size:
                bucket[_USED], bucket[_AT_NS] = used, now
                return
        error = RateLimited(f"the key is past its rate of {rate:g} requests a second; try again")
        error.retry_after = math.ceil((used - size) / rate / _REQUEST)
        raise error
