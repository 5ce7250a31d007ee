"""Runs queued jobs on threads, and watches their timeouts and their clients meanwhile.

A job is a record of what to do, with a future for its answer. A thread that finishes a job starts
the next one itself, so a busy event loop leaves no core idle.
"""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import SimpleQueue
from time import perf_counter_ns
from typing import Any, Generic, NamedTuple, Self, TypeVar

from packwell.errors import Cancelled, Error, Overloaded, TimedOut
from packwell.operators import Cancellation
from packwell.server.context import ClientLeft, RequestContext, current_request
from packwell.server.queues.fair_queue import LOWEST_PRIORITY, FairQueue, QueueEntry

_REVIEW_SECONDS = 0.005  # A run may turn out to be long, and others may then overtake it.
_UNWATCHED_SECONDS = 0.05  # A shorter run is not worth a task that watches for its client leaving.
_LONGEST_TIMEOUT = 1 << 40  # microseconds, about 13 days

UNFINISHED = object()
"""A job's result until it has one. A job that leaves its run with this waits for another turn."""


class Urgency(NamedTuple):
    """A request's `priority`, and its `timeout` in microseconds. Either is 0 if it is not given."""

    priority: int = 0
    timeout: int = 0

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> Self:
        """Read both from a request's parameters. A value that is not a count has no effect."""
        return cls(_count(parameters.get("priority")), _count(parameters.get("timeout")))

    @property
    def rank(self) -> int:
        """The priority as the queue orders it. A request that gives none comes last."""
        return min(self.priority or LOWEST_PRIORITY, LOWEST_PRIORITY)


class Job(QueueEntry):
    """The fields that every queued job has. A subclass adds those that say what to do.

    Make a job on the event loop, in the task that serves its request.
    """

    urgency = Urgency()
    """Stays the default unless the job has to wait, since reading it may take a parse."""
    cancellation: Cancellation | None = None
    """If the job has one, the queue cancels it when the client leaves during the run."""
    result: object = UNFINISHED
    failure: Exception | None = None

    def __init__(self, tenant: str, nbytes: int = 0) -> None:
        self.context = current_request.get() or RequestContext()
        super().__init__(tenant, nbytes, perf_counter_ns(), self.context.key_name)
        self.answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.watcher: asyncio.Task[None] | asyncio.TimerHandle | None = None

    async def read_urgency(self) -> Urgency:
        """Return the priority and the timeout that the job's request asks for."""
        return Urgency()

    @property
    def has_ended(self) -> bool:
        return self.result is not UNFINISHED or self.failure is not None

    def attempt(self, step: Callable[[Self], object]) -> None:
        """Take a step of the job on a queue's thread, and keep its result or its failure."""
        try:
            self.result = step(self)
        except Cancelled:
            self.failure = ClientLeft()
        except Exception as error:
            self.failure = self.context.public_error(error)

    def cancel(self) -> None:
        """End the run that the job is in, as far as that is only for its sake."""
        if self.cancellation:
            self.cancellation.cancel()

    def close(self) -> None:
        """Give up what the job holds between its turns. It has ended, or has been dropped."""


AnyJob = TypeVar("AnyJob", bound=Job)


class WorkQueue(Generic[AnyJob]):
    """Calls `perform` for each job on one of `threads` threads. Up to `capacity` more may wait.

    `report` gets the numbers of running and of waiting jobs whenever they change.
    """

    def __init__(
        self,
        name: str,
        perform: Callable[[AnyJob], object],
        threads: int,
        capacity: int,
        report: Callable[[int, int], None] = lambda *_: None,
    ) -> None:
        self._name = name
        self._perform = perform
        self._capacity = capacity
        self._report = report
        self._lock = threading.Lock()
        self._arrival = threading.Condition(self._lock)
        self._queue: FairQueue[AnyJob] = FairQueue(threads, capacity)
        self._started: SimpleQueue[AnyJob | None] = SimpleQueue()
        self._thread_count = 0
        self._review_timer: asyncio.TimerHandle | None = None

    @property
    def waiting(self) -> int:
        return self._queue.waiting

    def has_waiting(self, tenant: str) -> bool:
        """Return whether a job of this tenant and of the current request's key is waiting."""
        return self._queue.has_waiting(tenant, _current_key())

    def is_ahead(self, job: AnyJob) -> bool:
        """Return whether a job's key has had clearly more time than another that wants some."""
        with self._lock:
            return self._queue.is_ahead(job, perf_counter_ns())

    def check_room(self, tenant: str = "") -> None:
        """Raise `Overloaded` if the current request's job for this tenant would be refused."""
        with self._lock:
            if not self._queue.has_room_for(tenant, _current_key()):
                raise self._full_error()

    async def submit(self, job: AnyJob) -> Any:
        """Queue a job, and return what `perform` returns for it.

        If its client leaves, a waiting job is dropped and a running one is cancelled. The caller
        should keep no reference to the job: a failed job holds its error, whose traceback holds the
        caller's frame, and that cycle would keep the request's body until the next collection.
        """
        with self._lock:
            self._queue.add(job)
            self._dispatch()
            if refused := self._queue.pop_overflow():
                _settle(refused.answer, None, self._full_error())
                refused.close()
                self._report_lengths()
            self._announce_arrival()
            del refused
        # A job that starts at once is spared the cost of a task, and of reading its urgency.
        if job.is_waiting:
            job.watcher = asyncio.create_task(self._watch_waiting(job))
        elif job.cancellation:
            loop = job.answer.get_loop()
            job.watcher = loop.call_later(_UNWATCHED_SECONDS, self._start_watching_client, job)
        try:
            return await job.answer
        except asyncio.CancelledError:
            self._abandon(job)
            raise
        finally:
            if job.watcher:
                job.watcher.cancel()
                job.watcher = None
            del job  # An error's traceback holds this frame too.

    def block(self, job: AnyJob) -> None:
        """Note that a started job is only waiting, so that another may start in its place."""
        if job not in self._queue.blocked:
            with self._lock:
                self._queue.block(job)
                self._dispatch()

    def unblock(self, job: AnyJob) -> None:
        """Count a job as running again, if it was blocked."""
        if job in self._queue.blocked:
            with self._lock:
                self._queue.unblock(job, perf_counter_ns())
                self._dispatch()

    def begin_gathering(self, leader: AnyJob) -> bool:
        """Keep the jobs that could follow a running one from starting, unless another does so."""
        with self._lock:
            return self._queue.begin_gathering(leader)

    def take_follower(
        self, leader: AnyJob, wanted: Callable[[AnyJob], bool], until_ns: int
    ) -> AnyJob | None:
        """Start a `wanted` job as a running one's follower, and wait for one until that time."""
        queue = self._queue
        with self._lock:
            while not (job := queue.start_follower(leader, wanted, now := perf_counter_ns())):
                if now >= until_ns:
                    break
                queue.block(leader, holds_up_tenant=False)
                self._dispatch()
                self._arrival.wait((until_ns - now) / 1e9)
            return job

    def release_follower(self, leader: AnyJob, job: AnyJob) -> None:
        """Take a follower out of its run, before that. Unless it has ended, it waits again."""
        with self._lock:
            self._queue.remove_follower(leader, job)
            if not job.has_run and (left := _seconds_left(job)) is not None and left <= 0:
                job.failure = job.failure or _timed_out(job)  # Its timer found it away.
            if goes_on := _goes_on(job):
                self._queue.add(job)
                self._dispatch()
                self._announce_arrival()
        if not goes_on:
            _hand_over([job])

    def end_gathering(self, leader: AnyJob) -> None:
        """Note that a job has all its followers, and begins to run."""
        with self._lock:
            self._queue.unblock(leader, perf_counter_ns())
            self._queue.end_gathering(leader)
            if leader.waits_for_followers:
                self._dispatch()
            self._report_lengths()

    def close(self) -> None:
        """End the threads once they have finished the jobs that were started."""
        for _ in range(self._thread_count):
            self._started.put(None)

    def _full_error(self) -> Overloaded:
        return Overloaded(
            f"the {self._name} queue is full, with {self._capacity} requests waiting; try again"
        )

    def _dispatch(self) -> None:
        """Start every job that may start. Hold the lock."""
        queue = self._queue
        while job := queue.start_next(perf_counter_ns()):
            self._started.put(job)
        while self._thread_count < len(queue.running) + len(queue.blocked):
            # A daemon, so that a long run cannot hold the process past its drain timeout.
            threading.Thread(target=self._serve, name=f"packwell-{self._name}", daemon=True).start()
            self._thread_count += 1
        self._report_lengths()

    def _announce_arrival(self) -> None:
        """Wake the jobs that wait for followers. Hold the lock."""
        if self._queue.blocked:
            self._arrival.notify_all()

    def _report_lengths(self) -> None:
        running = sum(1 + len(job.followers) for job in self._queue.running)
        self._report(running, self._queue.waiting)

    # On the event loop

    def _drop(self, job: AnyJob, error: Exception) -> bool:
        """End a job with this error if it is still waiting, and return whether it was."""
        with self._lock:
            if was_waiting := self._queue.remove(job):
                self._dispatch()
                _settle(job.answer, None, error)
            elif isinstance(error, ClientLeft):  # Under the lock, so that it cannot wait again.
                job.cancel()
        if was_waiting:
            job.close()
        return was_waiting

    def _abandon(self, job: AnyJob) -> None:
        self._drop(job, ClientLeft())

    def _start_watching_client(self, job: AnyJob) -> None:
        job.watcher = asyncio.create_task(self._watch_client(job))

    async def _watch_client(self, job: AnyJob) -> None:
        await job.context.disconnected()
        self._abandon(job)

    async def _watch_waiting(self, job: AnyJob) -> None:
        """Apply a waiting job's priority and timeout, and abandon the job if its client leaves."""
        if not self._review_timer:
            self._schedule_review()
        with suppress(Error, ClientLeft):  # Decoding the request in its turn will report the fault.
            job.urgency = await job.read_urgency()
        if job.urgency.priority:
            with self._lock:
                self._queue.set_priority(job, job.urgency.rank)
        try:
            async with asyncio.timeout(_seconds_left(job)):
                await self._watch_client(job)
        except TimeoutError:
            if job.has_run or not self._drop(job, _timed_out(job)):  # It is only for the start.
                await self._watch_client(job)

    def _schedule_review(self) -> None:
        self._review_timer = asyncio.get_running_loop().call_later(_REVIEW_SECONDS, self._review)

    def _review(self) -> None:
        """Start the jobs that may overtake by now, and come back while any job waits."""
        with self._lock:
            self._dispatch()
        self._review_timer = None
        if self._queue.waiting:
            self._schedule_review()

    # On the queue's threads

    def _serve(self) -> None:
        while job := self._started.get():
            self._run(job)
            del job  # Otherwise an idle thread would keep the last answer in memory.

    def _run(self, job: AnyJob) -> None:
        """Perform a job, start the next, and then hand the outcomes to the event loop."""
        job.attempt(self._perform)
        members: list[AnyJob] = [job, *job.followers]
        for member in members:
            if member.has_ended:  # First, so that the next job finds its memory free.
                member.close()
        with self._lock:
            unfinished = list(filter(_goes_on, members))
            self._queue.finish(job, perf_counter_ns(), unfinished)
            self._dispatch()
            if unfinished:
                self._announce_arrival()
        _hand_over([member for member in members if member not in unfinished])


def _current_key() -> str:
    request = current_request.get()
    return request.key_name if request else ""


def _goes_on(job: Job) -> bool:
    """Return whether a job needs another turn. One whose client has left ends here."""
    if not job.has_ended and job.cancellation and job.cancellation.is_cancelled:
        job.failure = ClientLeft()
    return not job.has_ended


def _hand_over(jobs: Sequence[Job]) -> None:
    """Give jobs that have ended their answers, with one call of the event loop."""
    for job in jobs:
        job.close()
    if outcomes := [(j.answer, j.result, j.failure) for j in jobs if not j.answer.cancelled()]:
        outcomes[0][0].get_loop().call_soon_threadsafe(_settle_all, outcomes)


def _settle_all(outcomes: Sequence[tuple[asyncio.Future[Any], object, Exception | None]]) -> None:
    for outcome in outcomes:
        _settle(*outcome)


def _count(value: object) -> int:
    """Return a parameter as a count, or 0. Protobuf's JSON writes a count as text."""
    if type(value) not in (int, float, str):
        return 0
    digits = str(value).removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) <= 20 else 0


def _seconds_left(job: Job) -> float | None:
    """Return how much longer a job may wait, or None if it has no timeout."""
    if not job.urgency.timeout:
        return None
    waited = (perf_counter_ns() - job.queued_ns) / 1e9
    return min(job.urgency.timeout, _LONGEST_TIMEOUT) / 1e6 - waited


def _timed_out(job: Job) -> TimedOut:
    return TimedOut(f"the timeout of {job.urgency.timeout} microseconds passed in the queue")


def _settle(answer: asyncio.Future[Any], result: object, error: Exception | None) -> None:
    """Give a future its error if there is one, or else its result, unless it was cancelled."""
    if answer.cancelled():
        return
    if error is None:
        answer.set_result(result)
    else:
        answer.set_exception(error)
