"""Decides the order in which waiting jobs run, by start-time fair queuing on two levels.

Groups share the time, and each group's tenants share its part. For inference a group is a key, or
all requests without one, and a tenant is a model. Both are charged for the time that their jobs
take, and whichever has been charged least goes next. Nothing is preempted. To overtake a long job,
a short one starts on a spare thread, and the operating system shares the cores between the two.

A job that starts may take others as its followers. They then hold one place, and each is charged
for its share of the time. A job that one run does not finish waits for another turn.
"""

import math
from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

LOWEST_PRIORITY = 1 << 64

_REMEMBERED_TENANTS = 4096
_FIRST_JOB_NS = 5_000_000  # what a tenant's first job is expected to take
_LONG_NS = 10_000_000  # A shorter job is not overtaken: this is about one time slice of Linux.
_MUCH_SHORTER = 8
_MOST_BLOCKED = 256  # Each blocked job keeps a thread.
_LONGEST_ANTICIPATION_NS = 5_000_000

_LONGEST_LEAD_NS = 50_000_000  # of a follower's tenant, over one that waits for another kind of run
# A group whose clients all wait for one run is idle between two. It keeps this much of what it is
# owed, for this long, or a group with more clients would always take the next run.
_KEPT_CREDIT_NS, _KEPT_FOR_NS = 200_000_000, 50_000_000
_ORDER = attrgetter("priority", "turn_ns")  # of one tenant's jobs
_CHARGE = attrgetter("group.charged_ns", "charged_ns")

UNKNOWN = object()
"""The merge key of a job of which only a thread can tell what runs it could share."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class _Group:
    """The jobs of some tenants, and the time that they have been charged together."""

    waiting: int = 0
    running: int = 0
    charged_ns: float = 0
    virtual_time: float = 0  # among its tenants
    last_ended_ns: float = -math.inf


@dataclass(eq=False, slots=True)
class _Account:
    """One tenant's jobs, the time that it has been charged, and the speed of its recent jobs."""

    group: _Group
    waiting: list[Any] = field(default_factory=list)
    running: int = 0
    blocked: int = 0
    charged_ns: float = 0
    ns_per_byte: float = 0

    def charge(self, ns: float, running: int) -> None:
        """Add to its time and to its number of running jobs, and to its group's."""
        for each in (self, self.group):
            each.charged_ns += ns
            each.running += running


class QueueEntry:
    """What the queue knows of a job. Its size predicts its time, from its tenant's recent jobs."""

    account: _Account
    merge_key: Hashable = None
    """Equal for jobs that may share a run. A job with None follows no other."""
    waits_for_followers = False
    """If so, others that do and have its key do not start while it gathers them."""
    size_in_run = 1
    """Its part of its run's work, in any unit that the run's jobs have in common."""
    is_resumed = False
    """Whether a thread has prepared it, so that it holds memory while it waits."""
    has_run = False
    """Whether a part of it has been computed. Only its client can end its wait then."""

    def __init__(self, tenant: str, nbytes: int, queued_ns: int, group: str = "") -> None:
        self.tenant, self.group = tenant, group
        self.nbytes = max(1, nbytes)
        self.queued_ns = self.turn_ns = queued_ns
        self.priority = LOWEST_PRIORITY
        self.is_waiting = False
        self.started_ns = 0
        self.charged_ns = 0.0  # the estimate that its tenant was charged at its start
        self.spent_ns = 0.0
        self.followers: list[Any] = []

    @property
    def expected_ns(self) -> float:
        return self.account.ns_per_byte * self.nbytes or _FIRST_JOB_NS


Entry = TypeVar("Entry", bound=QueueEntry)


class FairQueue(Generic[Entry]):
    """Lets `threads` jobs run, and `capacity` more wait. It is not thread-safe."""

    def __init__(self, threads: int, capacity: int) -> None:
        self._threads = threads
        self._capacity = capacity
        self._groups: WeakValueDictionary[str, _Group] = WeakValueDictionary()
        self._accounts: OrderedDict[tuple[str, str], _Account] = OrderedDict()
        self._backlog: dict[tuple[str, str], _Account] = {}  # the tenants that have jobs waiting
        self._virtual_time = 0.0  # among the groups
        # The last tenant and the last group to fall idle, each with until when it may be back.
        self._idle_tenant, self._idle_group = (_Account(_Group()), 0), (_Group(), 0)
        self.running: list[Entry] = []
        self.blocked: dict[Entry, bool] = {}
        """The jobs that have started and only wait, each with whether it holds up its tenant."""
        self._gathering: dict[Hashable, Entry] = {}  # the jobs that wait for followers
        self.waiting = 0

    def has_waiting(self, tenant: str, group: str = "") -> bool:
        return (group, tenant) in self._backlog

    def has_room_for(self, tenant: str, group: str = "") -> bool:
        """Return whether a new job might start, wait, or take the place of another tenant's."""
        if self.waiting < self._capacity or len(self.running) < self._threads:
            return True
        own = self._backlog.get((group, tenant)) or _Account(self._groups.get(group) or _Group())
        return any(
            len(other.waiting) > len(own.waiting) + 1
            if other.group is own.group
            else other.group.waiting > own.group.waiting + 1
            for other in self._backlog.values()
        )

    def add(self, job: Entry) -> None:
        """Make a job wait. Call `start_next` and then `pop_overflow` afterwards."""
        job.account = account = self._account(job)
        group = account.group
        # Time spent idle earns no credit.
        account.charged_ns = max(account.charged_ns, group.virtual_time)
        credit = _KEPT_CREDIT_NS if _is_active(group, job.turn_ns) else 0
        group.charged_ns = max(group.charged_ns, self._virtual_time - credit)
        insort(account.waiting, job, key=_ORDER)
        self._backlog[job.group, job.tenant] = account
        job.is_waiting = True
        group.waiting += 1
        self.waiting += 1

    def remove(self, job: Entry) -> bool:
        """Remove a job if it is still waiting, and return whether it was."""
        if not job.is_waiting:
            return False
        job.account.waiting.remove(job)
        if not job.account.waiting:
            del self._backlog[job.group, job.tenant]
        job.is_waiting = False
        job.account.group.waiting -= 1
        self.waiting -= 1
        return True

    def set_priority(self, job: Entry, priority: int) -> None:
        """Reorder a job among those of its tenant. The lowest number goes first."""
        was_waiting, job.priority = self.remove(job), priority
        if was_waiting:
            self.add(job)

    def pop_overflow(self) -> Entry | None:
        """If too many jobs wait, remove and return the last new one where most are waiting."""
        if self.waiting <= self._capacity:
            return None
        waiting = (job for account in self._backlog.values() for job in account.waiting)
        job: Entry | None = max(
            (job for job in waiting if not job.has_run),
            key=lambda job: (job.account.group.waiting, len(job.account.waiting), _ORDER(job)),
            default=None,
        )
        if job:
            self.remove(job)
        return job

    def start_next(self, now: int) -> Entry | None:
        """Count the next job as running and return it, or return None if none may start yet."""
        refused_keys: set[Hashable] = set()
        refused_group: _Group | None = None
        for account in sorted(self._backlog.values(), key=_CHARGE):
            job: Entry | None = account.waiting[0]
            if account.blocked:  # What holds memory must go on: the blocked job may need that.
                job = next((job for job in account.waiting if job.is_resumed), None)
            if not job or job.merge_key in refused_keys or self._must_leave_a_thread(account, now):
                continue
            if job.waits_for_followers and job.merge_key in self._gathering:
                continue
            # Past that many, jobs keep their places while they wait for memory that it may hold.
            must_go_on = job.is_resumed and len(self.blocked) >= _MOST_BLOCKED
            # A group that passed its own jobs would keep the threads from one that is owed them.
            group = account.group
            is_first = refused_group in (None, group)
            if (
                len(self.running) < self._threads
                or must_go_on
                or self._may_overtake(job, now, is_first)
            ):
                group.virtual_time = max(group.virtual_time, account.charged_ns)
                self._virtual_time = max(self._virtual_time, group.charged_ns)
                self._start(job, now)
                self.running.append(job)
                if job.waits_for_followers:
                    self.begin_gathering(job)
                return job
            refused_group = refused_group or group
            if job.merge_key not in (None, UNKNOWN):  # The first of a kind would take the others.
                refused_keys.add(job.merge_key)
        return None

    def start_follower(
        self, leader: Entry, wanted: Callable[[Entry], bool], now: int
    ) -> Entry | None:
        """Add the next `wanted` job that may share a running one's run to that one's followers.

        No tenant or group gets far ahead in this way of one whose jobs cannot follow. A group that
        is far ahead of one in the run stays out of it, unless it has just one job.
        """
        in_run = (job.account.group.charged_ns for job in (leader, *leader.followers))
        most_in_run = min(in_run) + _LONGEST_LEAD_NS
        most_of_groups, most_of_tenants = math.inf, dict[_Group, float]()
        for account in sorted(self._backlog.values(), key=_CHARGE):
            group = account.group
            if group.charged_ns > most_of_groups:
                break
            if account.charged_ns > most_of_tenants.get(group, math.inf):
                continue
            if group.charged_ns > most_in_run and group.running + group.waiting > 1:
                continue
            job: Entry
            for job in account.waiting:
                if job.merge_key in (leader.merge_key, UNKNOWN) and wanted(job):
                    self._start(job, now)
                    leader.followers.append(job)
                    return job
            if not account.blocked and account.waiting[0].merge_key != leader.merge_key:
                most_of_tenants.setdefault(group, account.charged_ns + _LONGEST_LEAD_NS)
                most_of_groups = min(most_of_groups, group.charged_ns + _LONGEST_LEAD_NS)
        return None

    def remove_follower(self, leader: Entry, job: Entry) -> None:
        """Undo `start_follower`, but leave it to the caller to `add` the job again."""
        leader.followers.remove(job)
        job.account.charge(-job.charged_ns, running=-1)

    def is_ahead(self, job: Entry, now: int) -> bool:
        """Return whether a running job's group is far ahead of another, which is not in its run."""
        others = {account.group for account in self._busy_accounts(())}
        others.add(self._idle_group[0])
        others -= {each.account.group for each in (job, *job.followers)}
        least = job.account.group.charged_ns - _LONGEST_LEAD_NS
        return any(_is_active(group, now) and group.charged_ns < least for group in others)

    def begin_gathering(self, job: Entry) -> bool:
        """Keep the jobs with this one's key waiting for it, unless another does so already."""
        return self._gathering.setdefault(job.merge_key, job) is job

    def end_gathering(self, job: Entry) -> None:
        for key in [key for key, gatherer in self._gathering.items() if gatherer is job]:
            del self._gathering[key]

    def block(self, job: Entry, holds_up_tenant: bool = True) -> None:
        """Let another job start in place of this one, unless too many are blocked."""
        if holds_up_tenant:
            self.end_gathering(job)
        if job not in self.blocked and len(self.blocked) < _MOST_BLOCKED:
            self.running.remove(job)
            self.blocked[job] = holds_up_tenant
            job.account.blocked += holds_up_tenant

    def unblock(self, job: Entry, now: int) -> None:
        """Count a job as running again. Its tenant is not charged for the time that it waited."""
        if job in self.blocked:
            job.account.blocked -= self.blocked.pop(job)
            self.running.append(job)
            job.started_ns = now

    def finish(self, job: Entry, now: int, unfinished: Container[Entry] = ()) -> None:
        """Free a job's place, and charge it and its followers their shares of the true time.

        Those that are `unfinished` wait again, behind their tenants' other jobs.
        """
        self.unblock(job, now)
        self.end_gathering(job)
        self.running.remove(job)
        members, job.followers = [job, *job.followers], []
        elapsed = now - job.started_ns
        # As in weighted fair queuing, virtual time follows what each would get of equal shares.
        # Otherwise every tenant that is new would pass one that comes back.
        busy_tenants = Counter(account.group for account in self._busy_accounts(members))
        self._virtual_time += elapsed / len(busy_tenants)
        unit_ns = elapsed / sum(member.size_in_run for member in members)
        for member in members:
            account, group = member.account, member.account.group
            share = unit_ns * member.size_in_run
            group.virtual_time += share / busy_tenants[group]
            group.last_ended_ns = now
            account.charge(share - member.charged_ns, running=-1)
            member.spent_ns += share
            if member in unfinished:
                member.turn_ns = now
                self.add(member)
                continue
            # The estimate falls at once and rises slowly: loads and first plans are exceptions.
            rate = member.spent_ns / member.nbytes
            account.ns_per_byte = min(rate, ((account.ns_per_byte or rate) * 3 + rate) / 4)
            if not (account.running or account.waiting):
                self._idle_tenant = account, _back_by(now, share)
            if not (group.running or group.waiting):
                self._idle_group = group, _back_by(now, elapsed)

    def _start(self, job: Entry, now: int) -> None:
        self.remove(job)
        job.started_ns = now
        job.charged_ns = job.expected_ns
        job.account.charge(job.charged_ns, running=1)

    def _busy_accounts(self, ending: Iterable[Entry]) -> set[_Account]:
        """Return the tenants with a job that waits, runs or is one of these."""
        followers = (each for job in self.running for each in job.followers)
        jobs = chain(ending, self.running, followers)
        return {*self._backlog.values(), *(job.account for job in jobs)}

    def _account(self, job: Entry) -> _Account:
        """Return the account of a job's tenant, and keep it as the most recently used."""
        name = job.group, job.tenant
        account = self._backlog.get(name) or self._accounts.pop(name, None)
        self._accounts[name] = account or _Account(self._groups.setdefault(job.group, _Group()))
        if len(self._accounts) > _REMEMBERED_TENANTS:
            self._accounts.popitem(last=False)
        return self._accounts[name]

    def _must_leave_a_thread(self, account: _Account, now: int) -> bool:
        """Return whether the last free thread is kept for a rival that has just fallen idle.

        This is anticipatory scheduling: a tenant's only client needs a moment to send its next
        request. No core idles meanwhile, since the pool's workers join the runs that are under way.
        """
        if len(self.running) != self._threads - 1:
            return False
        (tenant, tenant_until), (group, group_until) = self._idle_tenant, self._idle_group
        if now < group_until and _is_owed(group, account.group):
            return True
        return now < tenant_until and tenant.group is account.group and _is_owed(tenant, account)

    def _may_overtake(self, job: Entry, now: int, passes_own_group: bool) -> bool:
        """Return whether a job may start on a spare thread, although all the others are busy."""
        # The last spare threads are for the shortest jobs, which soon give them back.
        is_brief = job.expected_ns * _MUCH_SHORTER < _LONG_NS
        most_running = 3 * self._threads if is_brief else 2 * self._threads
        if len(self.running) >= most_running:
            return False
        group = job.account.group
        others = [each for each in self.running if passes_own_group or each.group != job.group]
        # Otherwise a tenant with one client would wait a turn after each job, and get only a third.
        for other in others:
            own, rival = _rivals(job, other)
            is_far_behind = other.account.group.charged_ns - group.charged_ns > _LONGEST_LEAD_NS
            could_wait = _may_merge(job, other) and not is_far_behind  # for the next run
            if not own.running and rival.running > 1 and not could_wait:
                return True
        passed = sum(_overtakes(job, other, now) for other in others)
        return len(self.running) - passed < self._threads


def _rivals(job: QueueEntry, other: QueueEntry) -> tuple[_Account | _Group, _Account | _Group]:
    """Return the two jobs' groups, or their tenants' accounts if they are of one group."""
    if job.group == other.group:
        return job.account, other.account
    return job.account.group, other.account.group


def _is_active(group: _Group, now: int) -> bool:
    return bool(group.running or group.waiting) or now - group.last_ended_ns < _KEPT_FOR_NS


def _back_by(now: int, spent_ns: float) -> int:
    """Return until when the next request is awaited of a client whose last one took so long."""
    return now + min(int(spent_ns) // 4, _LONGEST_ANTICIPATION_NS)


def _is_owed(idle: _Account | _Group, busy: _Account | _Group) -> bool:
    return not idle.running and busy.running > 0 and idle.charged_ns < busy.charged_ns


def _may_merge(job: QueueEntry, other: QueueEntry) -> bool:
    return job.merge_key not in (None, UNKNOWN) and job.merge_key == other.merge_key


def _overtakes(job: QueueEntry, running: QueueEntry, now: int) -> bool:
    """Return whether a job is much shorter than a long one, and its tenant has had no more time."""
    length = max(running.charged_ns, now - running.started_ns)
    if _may_merge(job, running):  # It would only take the jobs that the next run is to have.
        length /= 1 + len(running.followers)
    if length < _LONG_NS:
        return False
    if job.account is running.account:
        return job.nbytes * _MUCH_SHORTER < running.nbytes
    own, rival = _rivals(job, running)
    charged = rival.charged_ns + length - running.charged_ns
    return job.expected_ns * _MUCH_SHORTER < length and own.charged_ns <= charged
