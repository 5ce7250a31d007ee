"""Admission for `InferenceService`: bounded queues in front of threads, and a bound on bytes.

The queues keep blocking work off the event loop. Only the loop calls these classes, so their
counts need no lock.
"""

import asyncio
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from packwell.errors import Overloaded
from packwell.server.context import ClientLeft, RequestContext, current_request

Result = TypeVar("Result")


class BufferLimit:
    """Counts the bytes of request bodies and of unread answers that a worker holds."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.held = 0

    def reserve(self, size: int) -> None:
        """Add `size` to `held`, or refuse the request."""
        if self.held + size > self._limit:
            raise Overloaded(f"the queue is full, with {self.held} bytes waiting; try again")
        self.held += size


class _Job:
    __slots__ = ("done", "request", "work")

    def __init__(self, work: Callable[[], Any]) -> None:
        self.work = [work]
        self.request = current_request.get() or RequestContext()
        self.done: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def claim(self) -> Callable[[], Any] | None:
        """Return the work once: to a thread that will run it, or to the loop that drops it."""
        try:
            return self.work.pop()
        except IndexError:
            return None


class WorkQueue:
    """Runs work on `threads` threads, with room for `room` more jobs to wait."""

    def __init__(
        self, name: str, threads: int, room: int, report: Callable[[int], None] | None = None
    ) -> None:
        self._name = name
        self._threads = threads
        self._room = room
        self._report = report
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._admitted = 0
        self._started = 0

    def check_room(self) -> None:
        if self._admitted >= self._threads + self._room:
            raise Overloaded(
                f"the {self._name} queue is full, with {self._room} requests waiting; try again"
            )

    async def run(self, work: Callable[[], Result]) -> Result:
        """Return the result of `work`. It is dropped if its client leaves before its turn."""
        self.check_room()
        job = _Job(work)
        self._count(+1)
        # A job that starts at once cannot be dropped, and is spared the cost of a task.
        waits = self._admitted > self._threads
        watcher = asyncio.create_task(_drop_on_disconnect(job)) if waits else None
        try:
            self._jobs.put(job)
            if self._started < min(self._admitted, self._threads):
                self._start_thread()
            result: Result = await job.done
            return result
        finally:
            job.claim()
            self._count(-1)
            if watcher:
                watcher.cancel()

    def close(self) -> None:
        for _ in range(self._started):
            self._jobs.put(None)

    def _count(self, change: int) -> None:
        self._admitted += change
        if self._report:
            self._report(self._admitted)

    def _start_thread(self) -> None:
        # A daemon, so that a long run cannot hold the process past its drain timeout.
        threading.Thread(target=self._serve, name=f"packwell-{self._name}", daemon=True).start()
        self._started += 1

    def _serve(self) -> None:
        while job := self._jobs.get():
            _perform(job)
            del job  # Or an idle thread would keep the last answer in memory.


def _perform(job: _Job) -> None:
    if (work := job.claim()) is None:
        return
    outcome: tuple[Callable[[Any], None], Any]
    try:
        outcome = job.done.set_result, work()
    except Exception as error:
        outcome = job.done.set_exception, job.request.public_error(error)
    if not job.done.cancelled():
        job.done.get_loop().call_soon_threadsafe(_settle, job.done, *outcome)


def _settle(done: asyncio.Future[Any], finish: Callable[[Any], None], outcome: Any) -> None:
    if not done.cancelled():
        finish(outcome)


async def _drop_on_disconnect(job: _Job) -> None:
    await job.request.disconnected()
    if job.claim():
        job.done.set_exception(ClientLeft())
