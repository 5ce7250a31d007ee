"""Decides the order in which waiting jobs run, by start-time fair queuing between tenants.

For inference, each model is a tenant. A tenant is charged for the time that its jobs take, and the
one that has been charged least goes next. Nothing is preempted. To overtake a long job, a short one
starts on a spare thread, and the operating system shares the cores between the two.
"""

from bisect import insort
from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Generic, TypeVar

LOWEST_PRIORITY = 1 << 64

_REMEMBERED_TENANTS = 4096
_FIRST_JOB_NS = 5_000_000  # what a tenant's first job is expected to take
_LONG_NS = 10_000_000  # A shorter job is not overtaken: this is about one time slice of Linux.
_MUCH_SHORTER = 8
_MOST_BLOCKED = 256  # Each blocked job keeps a thread.
_LONGEST_ANTICIPATION_NS = 5_000_000

_ORDER = attrgetter("priority", "queued_ns")  # of one tenant's jobs


@dataclass(eq=False, slots=True)
class _Account:
    """One tenant's jobs, the time that it has been charged, and the speed of its recent jobs."""

    waiting: list[Any] = field(default_factory=list)
    running: int = 0
    blocked: int = 0
    charged_ns: float = 0
    ns_per_byte: float = 0


class QueueEntry:
    """What the queue knows of a job. Its size predicts its time, from its tenant's recent jobs."""

    account: _Account

    def __init__(self, tenant: str, nbytes: int, queued_ns: int) -> None:
        self.tenant = tenant
        self.nbytes = max(1, nbytes)
        self.queued_ns = queued_ns
        self.priority = LOWEST_PRIORITY
        self.is_waiting = False
        self.started_ns = 0
        self.charged_ns = 0.0  # the estimate that its tenant was charged at its start

    @property
    def expected_ns(self) -> float:
        return self.account.ns_per_byte * self.nbytes or _FIRST_JOB_NS


Entry = TypeVar("Entry", bound=QueueEntry)


class FairQueue(Generic[Entry]):
    """Lets `threads` jobs run, and `capacity` more wait. It is not thread-safe."""

    def __init__(self, threads: int, capacity: int) -> None:
        self._threads = threads
        self._capacity = capacity
        self._accounts: OrderedDict[str, _Account] = OrderedDict()
        self._backlog: dict[str, _Account] = {}  # the tenants that have jobs waiting
        self._virtual_time = 0.0
        self._anticipated = _Account(), 0  # the last to fall idle, and until when it may be back
        self.running: list[Entry] = []
        self.blocked: set[Entry] = set()
        """The jobs that have started and wait for memory. They leave their places to others."""
        self.waiting = 0

    def has_waiting(self, tenant: str) -> bool:
        return tenant in self._backlog

    def has_room_for(self, tenant: str) -> bool:
        """Return whether a new job might start, wait, or take the place of another tenant's."""
        if self.waiting < self._capacity or len(self.running) < self._threads:
            return True
        queued = len(self._backlog[tenant].waiting) if tenant in self._backlog else 0
        return any(len(account.waiting) > queued + 1 for account in self._backlog.values())

    def add(self, job: Entry) -> None:
        """Make a job wait. Call `start_next` and then `pop_overflow` afterwards."""
        job.account = account = self._account(job.tenant)
        # Time spent idle earns no credit.
        account.charged_ns = max(account.charged_ns, self._virtual_time)
        insort(account.waiting, job, key=_ORDER)
        self._backlog[job.tenant] = account
        job.is_waiting = True
        self.waiting += 1

    def remove(self, job: Entry) -> bool:
        """Remove a job if it is still waiting, and return whether it was."""
        if not job.is_waiting:
            return False
        job.account.waiting.remove(job)
        if not job.account.waiting:
            del self._backlog[job.tenant]
        job.is_waiting = False
        self.waiting -= 1
        return True

    def set_priority(self, job: Entry, priority: int) -> None:
        """Reorder a waiting job among those of its tenant. The lowest number goes first."""
        if self.remove(job):
            job.priority = priority
            self.add(job)

    def pop_overflow(self) -> Entry | None:
        """If too many jobs wait, remove and return the last job of the tenant that has most."""
        if self.waiting <= self._capacity:
            return None
        longest = max(
            self._backlog.values(),
            key=lambda account: (len(account.waiting), _ORDER(account.waiting[-1])),
        )
        job: Entry = longest.waiting[-1]
        self.remove(job)
        return job

    def start_next(self, now: int) -> Entry | None:
        """Count the next job as running and return it, or return None if none may start yet."""
        for account in sorted(self._backlog.values(), key=attrgetter("charged_ns")):
            job: Entry = account.waiting[0]
            if account.blocked or self._must_leave_a_thread(account, now):
                continue
            if len(self.running) < self._threads or self._may_overtake(job, now):
                self.remove(job)
                self.running.append(job)
                self._virtual_time = max(self._virtual_time, account.charged_ns)
                job.started_ns = now
                job.charged_ns = job.expected_ns
                account.charged_ns += job.charged_ns
                account.running += 1
                return job
        return None

    def block(self, job: Entry) -> None:
        """Let another tenant's job start in place of this one, unless too many are blocked."""
        if job not in self.blocked and len(self.blocked) < _MOST_BLOCKED:
            self.running.remove(job)
            self.blocked.add(job)
            job.account.blocked += 1

    def unblock(self, job: Entry, now: int) -> None:
        """Count a job as running again. Its tenant is not charged for the time that it waited."""
        if job in self.blocked:
            self.blocked.remove(job)
            self.running.append(job)
            job.account.blocked -= 1
            job.started_ns = now

    def finish(self, job: Entry, now: int) -> None:
        """Free a job's place, and charge its tenant the true time in place of the estimate."""
        self.unblock(job, now)
        account = job.account
        elapsed = now - job.started_ns
        self.running.remove(job)
        account.running -= 1
        account.charged_ns += elapsed - job.charged_ns
        # The estimate falls at once and rises slowly, since loads and first plans are exceptions.
        rate = elapsed / job.nbytes
        account.ns_per_byte = min(rate, ((account.ns_per_byte or rate) * 3 + rate) / 4)
        if not (account.running or account.waiting):
            self._anticipated = account, now + min(elapsed // 4, _LONGEST_ANTICIPATION_NS)

    def _account(self, tenant: str) -> _Account:
        """Return a tenant's account, and keep it as the most recently used."""
        account = self._backlog.get(tenant) or self._accounts.pop(tenant, None) or _Account()
        self._accounts[tenant] = account
        if len(self._accounts) > _REMEMBERED_TENANTS:
            self._accounts.popitem(last=False)
        return account

    def _must_leave_a_thread(self, account: _Account, now: int) -> bool:
        """Return whether the last free thread is kept for a tenant that has just fallen idle.

        This is anticipatory scheduling: a tenant's only client needs a moment to send its next
        request. No core idles meanwhile, since the pool's workers join the runs that are under way.
        """
        idle, until = self._anticipated
        is_owed = now < until and not idle.running and idle.charged_ns < account.charged_ns
        return is_owed and account.running > 0 and len(self.running) == self._threads - 1

    def _may_overtake(self, job: Entry, now: int) -> bool:
        """Return whether a job may start on a spare thread, although all the others are busy."""
        # The last spare threads are for the shortest jobs, which soon give them back.
        is_brief = job.expected_ns * _MUCH_SHORTER < _LONG_NS
        most_running = 3 * self._threads if is_brief else 2 * self._threads
        if len(self.running) >= most_running:
            return False
        # Otherwise a tenant with one client would wait a turn after each job, and get only a third.
        if not job.account.running and any(other.account.running > 1 for other in self.running):
            return True
        return sum(not _overtakes(job, other, now) for other in self.running) < self._threads


def _overtakes(job: QueueEntry, running: QueueEntry, now: int) -> bool:
    """Return whether a job is much shorter than a long one, and its tenant has had no more time."""
    length = max(running.charged_ns, now - running.started_ns)
    if length < _LONG_NS:
        return False
    if job.account is running.account:
        return job.nbytes * _MUCH_SHORTER < running.nbytes
    charged = running.account.charged_ns + length - running.charged_ns
    return job.expected_ns * _MUCH_SHORTER < length and job.account.charged_ns <= charged
