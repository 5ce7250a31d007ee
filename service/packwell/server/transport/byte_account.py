"""Counts the bytes that a worker holds for its clients, on both transports together.

Each request has a `Reservation`. Its body, what is parsed from it and its answer are added to that
before their memory is taken, and all are released when the answer has been sent.
"""

import math
import threading
import time

from packwell.errors import Overloaded
from packwell.server.settings import LEAST_PROGRESS
from packwell.server.transport.connections import Pace

ALLOWANCE_BYTES = 1 << 14
"""The bytes that a connection may hold uncounted. The limit on connections bounds the sum."""
# A tenant may hold this many times the bytes that it leaves free: 7/8 of the limit, if it is alone.
# These are the dynamic thresholds of a network switch's shared buffer, and they always leave room.
_SHARE_OF_FREE = 7
_STALL_SECONDS_IN_SHORTAGE = 2
_SHORTAGE_SECONDS = 3  # how long one refusal counts as a shortage
# In a shortage a transfer must move one such part of what it holds in that time, or all in 32 s.
_PARTS_IN_SHORTAGE = 16


class ByteAccount:
    """Holds reservations to `limit` bytes in all, and lets one more request overflow that limit.

    So any request within its own limits can be served, and others go on beside it.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._total = 0
        self._by_tenant: dict[str, int] = {}
        self._counted: dict[Reservation, tuple[str, int]] = {}
        self._overflow: Reservation | None = None
        self._shortage_until = -math.inf
        self._scaled_pace_until = (
            -math.inf
        )  # Until then, a transfer that holds more must move more.
        self.lock = threading.Lock()

    @property
    def held(self) -> int:
        """The bytes of all counted reservations, the one that overflows included."""
        overflow = self._overflow
        return self._total + (overflow.size if overflow else 0)

    @property
    def is_short(self) -> bool:
        """Whether a tenant has just been refused room that another one holds."""
        return time.monotonic() < self._shortage_until

    def pace(self, timeout: int, held: int) -> Pace:
        """Return how fast a transfer that holds `held` bytes must move: faster in a shortage."""
        if not self.is_short:
            return Pace(LEAST_PROGRESS, timeout)
        nbytes = LEAST_PROGRESS
        if time.monotonic() < self._scaled_pace_until:
            nbytes = max(nbytes, held // _PARTS_IN_SHORTAGE)
        return Pace(nbytes, min(timeout, _STALL_SECONDS_IN_SHORTAGE))

    def resize(self, reservation: "Reservation", tenant: str, size: int) -> None:
        """Count a reservation at this size, or raise and change nothing. Hold the lock."""
        overflows = self.must_overflow(reservation, tenant, size)
        if reservation is self._overflow:
            self._overflow = None
        elif reservation in self._counted:
            old_tenant, old_size = self._counted.pop(reservation)
            self._count(old_tenant, -old_size)
        if overflows:
            self._overflow = reservation
        elif size:
            self._counted[reservation] = tenant, size
            self._count(tenant, size)

    def must_overflow(self, reservation: "Reservation", tenant: str, size: int) -> bool:
        """Return False if a reservation fits at this size, and True if it fits as the overflow.

        Raise `Overloaded` if it fits neither way. Hold the lock.
        """
        old_tenant, old_size = self._counted.get(reservation, (tenant, 0))
        admitted = old_size if old_tenant == tenant else 0
        if size <= admitted:
            return False
        free = self._limit - (self._total - old_size) - size
        rest_of_tenant = self._by_tenant.get(tenant, 0) - admitted
        if rest_of_tenant + size <= _SHARE_OF_FREE * free:
            return False
        if reservation is self._overflow:
            return True
        # A tenant that has filled its share must let its own requests end first. But one that has
        # been admitted may go on, or many that grow at once could all be refused.
        could_ever_fit = size <= _SHARE_OF_FREE * (self._limit - size)
        must_wait = rest_of_tenant and not admitted and could_ever_fit
        if self._overflow is None and not must_wait:
            return True
        if rest_of_tenant < size and self._overflow and self._overflow.tenant != tenant:
            self._shortage_until = time.monotonic() + _SHORTAGE_SECONDS
            # A request that is itself too large for the account has no claim over one that moves.
            if could_ever_fit:
                self._scaled_pace_until = self._shortage_until
        raise Overloaded(
            f"the queue is full, with {self.held} bytes waiting (--max-queue-bytes); try again"
        )

    def _count(self, tenant: str, nbytes: int) -> None:
        self._total += nbytes
        held = self._by_tenant.pop(tenant, 0) + nbytes
        if held:
            self._by_tenant[tenant] = held


class Allowance:
    """The bytes that one connection's requests may still hold without being counted or refused."""

    free = ALLOWANCE_BYTES


class Reservation:
    """Counts the bytes that one request holds. Any thread may use it, and may get `Overloaded`.

    The account counts them all, unless they fit in `allowance`. Where a connection serves many
    requests at once, give them the same allowance before anything is added.
    """

    def __init__(self, account: ByteAccount, tenant: str) -> None:
        self._account = account
        self.tenant = tenant
        self.size = 0
        self.allowance = Allowance()
        self._uncounted = 0
        self._is_closed = False

    def check(self, nbytes: int) -> None:
        """Raise if `add` would, so that a request can be refused before its body is sent."""
        if self.size + nbytes > self._uncounted + self.allowance.free:
            with self._account.lock:
                self._account.must_overflow(self, self.tenant, self.size + nbytes)

    def add(self, nbytes: int) -> None:
        """Count bytes that are about to be taken, or with a negative number those now freed."""
        with self._account.lock:
            if self._is_closed:  # A thread may still work for a request that has been abandoned.
                raise Overloaded("the request has ended")
            self._resize(self.size + nbytes)

    def move_to(self, tenant: str) -> None:
        """Count these bytes under another tenant, or raise if that one has no room."""
        with self._account.lock:
            if self.size > self._uncounted:
                self._account.resize(self, tenant, self.size)
            self.tenant = tenant

    def close(self) -> None:
        """Release all the bytes. Any later `add` raises."""
        with self._account.lock:
            self._resize(0)
            self._is_closed = True

    def _resize(self, size: int) -> None:
        """Hold `size` bytes, within the allowance or else in the account. Hold the lock."""
        uncounted = size if size <= self._uncounted + self.allowance.free else 0
        if size > uncounted or self.size > self._uncounted:
            self._account.resize(self, self.tenant, size - uncounted)
        self.allowance.free += self._uncounted - uncounted
        self.size = size
        self._uncounted = uncounted
