"""The bounded queues in front of `InferenceService`'s threads, which keep work off the event loop.

A thread that finishes takes the next job itself, so a busy loop leaves no core idle.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from queue import SimpleQueue
from time import perf_counter_ns
from typing import Any, NamedTuple, Self, TypeVar

from packwell.errors import Cancelled, Error, Overloaded, TimedOut
from packwell.server.context import ClientLeft, RequestContext, current_request
from packwell.server.queues.fair_queue import LOWEST_PRIORITY, FairQueue, Job

Result = TypeVar("Result")

_REVIEW_SECONDS = 0.005  # A run may turn out to be long, and others may then overtake it.
_UNWATCHED_SECONDS = 0.05  # A shorter run is not worth a task that watches for its client leaving.


class Urgency(NamedTuple):
    """The protocol's `priority` and `timeout`, in microseconds. Either is 0 if it is not given."""

    priority: int = 0
    timeout: int = 0

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> Self:
        """Protobuf's JSON writes a count as text. A value that is no count has no effect."""

        def count(value: object) -> int:
            digits = str(value).removesuffix(".0") if type(value) in (int, float, str) else ""
            return int(digits) if digits.isdecimal() and len(digits) <= 20 else 0

        return cls(*(count(parameters.get(name)) for name in cls._fields))


async def _not_urgent() -> Urgency:
    return Urgency()


class _Job(Job):
    def __init__(
        self, work: Callable[[], Any], model: str, nbytes: int, cancel: Callable[[], None] | None
    ) -> None:
        super().__init__(model, nbytes, perf_counter_ns())
        self.work, self.cancel = work, cancel
        self.watcher: asyncio.Task[None] | asyncio.TimerHandle | None = None
        self.request = current_request.get() or RequestContext()
        self.done: asyncio.Future[Any] = asyncio.get_running_loop().create_future()


class WorkQueue:
    """Runs work on `threads` threads, with room for `room` more jobs to wait.

    `report` gets the numbers of running and of waiting jobs whenever they change.
    """

    def __init__(
        self,
        name: str,
        threads: int,
        room: int,
        report: Callable[[int, int], None] = lambda *_: None,
    ) -> None:
        self._name, self._room, self._report = name, room, report
        self._lock, self._queue = threading.Lock(), FairQueue(threads, room)
        self._started: SimpleQueue[Any] = SimpleQueue()
        self._threads, self._current = 0, threading.local()
        self._review: asyncio.TimerHandle | None = None
        self.has_waiting = self._queue.has_waiting

    def check_room(self, model: str = "") -> None:
        with self._lock:
            if not self._queue.has_room_for(model):
                raise self._full()

    async def run(
        self,
        work: Callable[[], Result],
        model: str = "",
        nbytes: int = 0,
        urgency: Callable[[], Awaitable[Urgency]] = _not_urgent,
        cancel: Callable[[], None] | None = None,
    ) -> Result:
        """Return the result of `work`, unless its client leaves.

        Then it is dropped if it still waits, and told to stop by `cancel` if it has started.
        """
        job = _Job(work, model, nbytes, cancel)
        with self._lock:
            self._queue.add(job)
            self._dispatch()
        # A job that starts at once is spared the cost of a task, and of reading its urgency.
        if job.is_waiting:
            job.watcher = asyncio.create_task(self._watch_waiting(job, urgency))
        elif cancel:
            job.watcher = job.done.get_loop().call_later(_UNWATCHED_SECONDS, self._watch_late, job)
        try:
            result: Result = await job.done
            return result
        except asyncio.CancelledError:
            self._abandon(job)
            raise
        finally:
            if job.watcher:
                job.watcher.cancel()
                job.watcher = None
            # An error's traceback holds this frame, and the job holds the error. That cycle would
            # keep the request's body until the collector came by.
            del job

    def block_current_job(self) -> None:
        """Tell the queue that the calling work only waits for now, so that others may start."""
        if self._current.job not in self._queue.blocked:
            with self._lock:
                self._queue.block(self._current.job)
                self._dispatch()

    def unblock_current_job(self) -> None:
        if self._current.job in self._queue.blocked:
            with self._lock:
                self._queue.unblock(self._current.job, perf_counter_ns())
                self._dispatch()

    def close(self) -> None:
        for _ in range(self._threads):
            self._started.put(None)

    def _full(self) -> Overloaded:
        return Overloaded(
            f"the {self._name} queue is full, with {self._room} requests waiting; try again"
        )

    def _dispatch(self) -> None:
        queue = self._queue
        while job := queue.start_next(perf_counter_ns()):
            self._started.put(job)
        while self._threads < len(queue.running) + len(queue.blocked):
            # A daemon, so that a long run cannot hold the process past its drain timeout.
            threading.Thread(target=self._serve, name=f"packwell-{self._name}", daemon=True).start()
            self._threads += 1
        if isinstance(refused := queue.overflow(), _Job):  # Only ever on the loop, after an add.
            _settle(refused.done, refused.done.set_exception, self._full())
        self._report(len(queue.running), queue.waiting)

    def _drop(self, job: _Job, error: Exception) -> bool:
        """End a job with this error if it is still waiting, and return whether it was."""
        with self._lock:
            if was_waiting := self._queue.remove(job):
                self._dispatch()
                _settle(job.done, job.done.set_exception, error)
        return was_waiting

    def _abandon(self, job: _Job) -> None:
        if not self._drop(job, ClientLeft()) and job.cancel:
            job.cancel()

    def _watch_late(self, job: _Job) -> None:
        job.watcher = asyncio.create_task(self._watch_client(job))

    async def _watch_client(self, job: _Job) -> None:
        await job.request.disconnected()
        self._abandon(job)

    async def _watch_waiting(self, job: _Job, urgency: Callable[[], Awaitable[Urgency]]) -> None:
        self._review = self._review or self._review_soon()
        priority, timeout = Urgency()
        with suppress(Error, ClientLeft):  # Decoding it in its turn will tell what is wrong.
            priority, timeout = await urgency()
        if priority:
            with self._lock:
                self._queue.set_priority(job, min(priority, LOWEST_PRIORITY))
        waited = (perf_counter_ns() - job.order[1]) / 1e9
        try:
            async with asyncio.timeout(min(timeout, 1 << 40) / 1e6 - waited if timeout else None):
                await self._watch_client(job)
        except TimeoutError:
            late = f"the timeout of {timeout} microseconds passed in the queue"
            if not self._drop(job, TimedOut(late)):
                await self._watch_client(job)

    def _review_soon(self) -> asyncio.TimerHandle:
        def review() -> None:
            with self._lock:
                self._dispatch()
            self._review = self._review_soon() if self._queue.waiting else None

        return asyncio.get_running_loop().call_later(_REVIEW_SECONDS, review)

    def _serve(self) -> None:
        while job := self._started.get():
            self._current.job = job
            self._perform(job)
            del job, self._current.job  # Or an idle thread would keep the last answer in memory.

    def _perform(self, job: _Job) -> None:
        outcome: tuple[Callable[[Any], None], Any]
        try:
            outcome = job.done.set_result, job.work()
        except Cancelled:
            outcome = job.done.set_exception, ClientLeft()
        except Exception as error:
            outcome = job.done.set_exception, job.request.public_error(error)
        del job.work
        with self._lock:
            self._queue.finish(job, perf_counter_ns())
            self._dispatch()
        if not job.done.cancelled():
            job.done.get_loop().call_soon_threadsafe(_settle, job.done, *outcome)


def _settle(done: asyncio.Future[Any], finish: Callable[[Any], None], outcome: Any) -> None:
    if not done.cancelled():
        finish(outcome)
