"""What the connections of both transports share: who makes way, and what counts as a stall."""

import heapq
import time
from typing import Protocol, TypeVar

from packwell.server.settings import LEAST_PROGRESS


class Occupant(Protocol):
    """A connection or a stream, of which a worker has a limited number."""

    last_request: float

    @property
    def waits_for_client(self) -> bool: ...

    def evict(self) -> None: ...


Kind = TypeVar("Kind", bound=Occupant)


def make_room(occupants: set[Kind], most: int) -> None:
    """Past `most`, evict the eighth that have longest waited for their clients.

    So a new client, such as a liveness probe, always finds a place.
    """
    if len(occupants) > most:
        waiting = [each for each in occupants if each.waits_for_client]
        for each in heapq.nsmallest(most // 8 + 1, waiting, key=lambda each: each.last_request):
            occupants.discard(each)
            each.evict()


class Progress:
    """Keeps the time at which a transfer began, or had last moved `LEAST_PROGRESS` bytes."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.since, self._moved = time.monotonic(), 0

    def add(self, nbytes: int) -> None:
        self._moved += nbytes
        if self._moved >= LEAST_PROGRESS:
            self.restart()
