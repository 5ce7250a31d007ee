"""The bound on the bytes of request bodies and of unread answers that a worker holds."""

from collections import defaultdict

from packwell.errors import Overloaded


class BufferLimit:
    """Counts by model, and keeps an eighth from any one of them. Only the event loop calls it."""

    def __init__(self, limit: int) -> None:
        self._limit, self._total = limit, 0
        self._by_model = defaultdict[str, int](int)

    def reserve(self, model: str, size: int, own: int = 0) -> None:
        """As `hold`, or refuse a request that has `own` bytes so far. A lone one may take all."""
        held = self._by_model.get(model, 0)
        is_greedy = held > own and held + size > self._limit - self._limit // 8
        if is_greedy or self._total + size > self._limit:
            raise Overloaded(f"the queue is full, with {self._total} bytes waiting; try again")
        self.hold(model, size)

    def hold(self, model: str, size: int) -> None:
        self._total += size
        self._by_model[model] += size

    def release(self, model: str, size: int) -> None:
        self.hold(model, -size)
        if not self._by_model[model]:
            del self._by_model[model]
