"""A bounded queue in front of a few threads, which keeps blocking work off the event loop."""

import asyncio
import threading
import traceback
from collections.abc import Awaitable, Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from packwell.errors import Overloaded

Result = TypeVar("Result")


class ClientLeft(Exception):
    """Nobody is waiting for the answer any more."""


class _Job:
    __slots__ = ("done", "work")

    def __init__(self, work: Callable[[], Any], done: asyncio.Future[Any]) -> None:
        self.work = [work]
        self.done = done

    def claim(self) -> Callable[[], Any] | None:
        """The work, for whoever asks first: a thread to do it, or the loop to drop it."""
        try:
            return self.work.pop()
        except IndexError:
            return None


class WorkQueue:
    """Runs work on `threads` threads, with room for `room` more jobs to wait.

    Only the event loop calls its methods, so its count needs no lock.
    """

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

    async def run(
        self, work: Callable[[], Result], left: Callable[[], Awaitable[None]] | None
    ) -> Result:
        """The result of `work`. If `left` returns before its turn, it is dropped instead."""
        self.check_room()
        job = _Job(work, asyncio.get_running_loop().create_future())
        self._count(+1)
        # A job that starts at once cannot be dropped, and is spared the cost of a task.
        waits = self._admitted > self._threads
        watcher = asyncio.create_task(_drop_when(left, job)) if waits and left else None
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
        # The error and its future make a cycle, which must not hold a model until it is collected.
        traceback.clear_frames(error.__traceback__)
        outcome = job.done.set_exception, error
    if not job.done.cancelled():
        job.done.get_loop().call_soon_threadsafe(_settle, job.done, *outcome)


def _settle(done: asyncio.Future[Any], finish: Callable[[Any], None], outcome: Any) -> None:
    if not done.cancelled():
        finish(outcome)


async def _drop_when(left: Callable[[], Awaitable[None]], job: _Job) -> None:
    await left()
    if job.claim():
        job.done.set_exception(ClientLeft())
