"""Decides, for both transports, which connections make way and which transfers have stalled."""

import fcntl
import heapq
import sys
import termios
import time
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, TypeVar


class Evictable(Protocol):
    """A connection or a stream. A worker has a limited number, and may close one to make room."""

    last_request: float

    @property
    def waits_for_client(self) -> bool:
        """Whether the server has nothing to do for it until its client sends or reads."""

    def evict(self) -> None: ...


AnyEvictable = TypeVar("AnyEvictable", bound=Evictable)


def make_room(occupants: set[AnyEvictable], most: int) -> None:
    """If there are more than `most`, evict the eighth that have waited longest for their clients.

    So a new client, such as a liveness probe, always finds a place.
    """
    if len(occupants) > most:
        waiting = [occupant for occupant in occupants if occupant.waits_for_client]
        for occupant in heapq.nsmallest(most // 8 + 1, waiting, key=attrgetter("last_request")):
            occupants.discard(occupant)
            occupant.evict()


class Pace(NamedTuple):
    """A transfer has stalled if it takes longer than `seconds` to move `nbytes`."""

    nbytes: int
    seconds: int


class Progress:
    """Keeps the time at which a transfer began, or was last seen to keep its pace."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.since = time.monotonic()
        self._moved = 0

    def add(self, nbytes: int) -> None:
        self._moved += nbytes

    def has_stalled(self, now: float, pace: Pace) -> bool:
        """Return whether the transfer has fallen behind `pace`.

        Call it at every check of the timeouts, since only this call notes progress.
        """
        if self._moved >= pace.nbytes:
            self.restart()
        return now - self.since > pace.seconds


def unacknowledged_bytes(transport: Any) -> int:
    """Return how many of the bytes written to a transport its peer has yet to acknowledge.

    The transport's own buffer shrinks only when a third of the kernel's, of megabytes, is free.
    """
    unsent: int = transport.get_write_buffer_size()
    if (descriptor := transport.get_extra_info("socket").fileno()) < 0:  # It has been closed.
        return unsent
    in_kernel = fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))  # also named SIOCOUTQ
    return unsent + int.from_bytes(in_kernel, sys.byteorder)
