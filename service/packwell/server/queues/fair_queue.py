"""The order in which waiting requests run: start-time fair queuing between models.

Each model is charged its runs' time, and the least charged goes next. Nothing is preempted. To pass
a long run, a job starts on a spare thread, and the kernel shares the cores between the two.
"""

from bisect import insort
from collections import OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter

LOWEST_PRIORITY = 1 << 64

_REMEMBERED_MODELS = 4096
_UNKNOWN_NS = 5_000_000  # what a model's first run is expected to take
_LONG_NS = 10_000_000  # A shorter run is waited for: it is about one slice of the kernel's.
_MUCH_SHORTER = 8
_MOST_BLOCKED = 256  # Each keeps a thread.
_LONGEST_ANTICIPATION_NS = 5_000_000


@dataclass(eq=False, slots=True)
class _Account:
    waiting: list["Job"] = field(default_factory=list)
    running: int = 0
    blocked: int = 0
    charged_ns: float = 0
    ns_per_byte: float = 0


class Job:
    """A request's place in the queue. Its size predicts its time, among those of its model."""

    account: _Account

    def __init__(self, model: str, nbytes: int, arrived_ns: int) -> None:
        self.model, self.nbytes = model, max(1, nbytes)
        self.order = LOWEST_PRIORITY, arrived_ns
        self.is_waiting, self.started_ns, self.charged_ns = False, 0, 0.0

    @property
    def expected_ns(self) -> float:
        return self.account.ns_per_byte * self.nbytes or _UNKNOWN_NS


class FairQueue:
    """Has `threads` jobs running, and room for `room` more to wait. Use it under a lock."""

    def __init__(self, threads: int, room: int) -> None:
        self._threads, self._room = threads, room
        self._accounts: OrderedDict[str, _Account] = OrderedDict()
        self._backlog: dict[str, _Account] = {}
        self._virtual_time = 0.0
        self._anticipated = _Account(), 0  # the last to fall idle, and until when it may be back
        self.running: list[Job] = []
        self.blocked: set[Job] = set()
        """The jobs that have started and now wait for memory. They leave their places to others."""
        self.waiting = 0

    def has_waiting(self, model: str) -> bool:
        return model in self._backlog

    def has_room_for(self, model: str) -> bool:
        """Whether a new job might start, wait, or take the place of another model's."""
        if self.waiting < self._room or len(self.running) < self._threads:
            return True
        own = len(self._backlog[model].waiting) if model in self._backlog else 0
        return any(len(each.waiting) > own + 1 for each in self._backlog.values())

    def add(self, job: Job) -> None:
        job.account = account = self._account(job.model)
        # Time spent idle earns no credit.
        account.charged_ns = max(account.charged_ns, self._virtual_time)
        insort(account.waiting, job, key=attrgetter("order"))
        self._backlog[job.model], job.is_waiting = account, True
        self.waiting += 1

    def remove(self, job: Job) -> bool:
        """Return whether it was still waiting."""
        if was_waiting := job.is_waiting:
            job.account.waiting.remove(job)
            if not job.account.waiting:
                del self._backlog[job.model]
            job.is_waiting = False
            self.waiting -= 1
        return was_waiting

    def set_priority(self, job: Job, priority: int) -> None:
        if self.remove(job):
            job.order = priority, job.order[1]
            self.add(job)

    def overflow(self) -> Job | None:
        """Remove a job that has no room: the last of the model with the most."""
        if self.waiting <= self._room:
            return None
        longest = max(self._backlog.values(), key=lambda a: (len(a.waiting), a.waiting[-1].order))
        self.remove(job := longest.waiting[-1])
        return job

    def start_next(self, now: int) -> Job | None:
        for account in sorted(self._backlog.values(), key=attrgetter("charged_ns")):
            job = account.waiting[0]
            if account.blocked or self._must_leave_a_thread(account, now):
                continue
            if len(self.running) < self._threads or self._may_overtake(job, now):
                self.remove(job)
                self.running.append(job)
                self._virtual_time = max(self._virtual_time, account.charged_ns)
                job.started_ns, job.charged_ns = now, job.expected_ns
                account.charged_ns += job.charged_ns
                account.running += 1
                return job
        return None

    def block(self, job: Job) -> None:
        """Let another model's job start in place of this one, unless too many are blocked."""
        if job not in self.blocked and len(self.blocked) < _MOST_BLOCKED:
            self.running.remove(job)
            self.blocked.add(job)
            job.account.blocked += 1

    def unblock(self, job: Job, now: int) -> None:
        """Count a job as running again. Its model is not charged for the time that it waited."""
        if job in self.blocked:
            self.blocked.remove(job)
            self.running.append(job)
            job.account.blocked -= 1
            job.started_ns = now

    def finish(self, job: Job, now: int) -> None:
        self.unblock(job, now)
        account, took = job.account, now - job.started_ns
        self.running.remove(job)
        account.running -= 1
        account.charged_ns += took - job.charged_ns
        # It falls at once and rises slowly, since loads and first plans are the exception.
        rate = took / job.nbytes
        account.ns_per_byte = min(rate, ((account.ns_per_byte or rate) * 3 + rate) / 4)
        if not (account.running or account.waiting):
            self._anticipated = account, now + min(took // 4, _LONGEST_ANTICIPATION_NS)

    def _account(self, model: str) -> _Account:
        account = self._backlog.get(model) or self._accounts.pop(model, None) or _Account()
        self._accounts[model] = account
        if len(self._accounts) > _REMEMBERED_MODELS:
            self._accounts.popitem(last=False)
        return account

    def _must_leave_a_thread(self, account: _Account, now: int) -> bool:
        """Anticipatory scheduling: a model's only client needs a moment to send its next request.

        No core idles meanwhile, since the pool's workers join the runs that are under way.
        """
        other, until = self._anticipated
        is_owed = now < until and not other.running and other.charged_ns < account.charged_ns
        return is_owed and account.running > 0 and len(self.running) == self._threads - 1

    def _may_overtake(self, job: Job, now: int) -> bool:
        # The last spare threads are for the shortest jobs, which soon give them back.
        is_brief = job.expected_ns * _MUCH_SHORTER < _LONG_NS
        if len(self.running) >= (2 + is_brief) * self._threads:
            return False
        # Or a model with one client would wait a turn after each run, and get only a third.
        if not job.account.running and any(each.account.running > 1 for each in self.running):
            return True
        return sum(not _passes(job, each, now) for each in self.running) < self._threads


def _passes(job: Job, running: Job, now: int) -> bool:
    """Whether a job is much shorter than a long one, and its model has not had more time."""
    length = max(running.charged_ns, now - running.started_ns)
    if length < _LONG_NS:
        return False
    if job.account is running.account:
        return job.nbytes * _MUCH_SHORTER < running.nbytes
    charged = running.account.charged_ns + length - running.charged_ns
    return job.expected_ns * _MUCH_SHORTER < length and job.account.charged_ns <= charged
