"""One worker's state: its store, threads, queues and plans."""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from packwell.errors import Error, InvalidState, NotFound, Overloaded
from packwell.operators import Budget, Plan, ThreadPool, cpu_quota, target_name, work_seconds
from packwell.operators.plan_cache import PlanCache
from packwell.server.access import Role
from packwell.server.logs import event
from packwell.server.metrics.recorder import MetricsRecorder, Report
from packwell.server.scheduling import WorkQueue
from packwell.server.settings import Settings
from packwell.store import Registration, Scanned, Served, Store

# Reads and changes mostly wait on files and locks, and never hold up inference.
_SIDE_THREADS = 4
_SIDE_ROOM = 64
# How long an idle worker may keep in memory what another has deleted.
_REFRESH_SECONDS = 0.5


def threads_for(settings: Settings, worker: int) -> int:
    """This worker's share of the compute threads: at least one."""
    share, spare = divmod(settings.threads or cpu_quota(), settings.workers)
    return max(1, share + (worker < spare))


class Service:
    store: Store
    pool: ThreadPool

    def __init__(
        self,
        settings: Settings,
        metrics: MetricsRecorder,
        worker: int = 0,
        *,
        refusal: str | None = None,
        sends_views: bool = False,
    ) -> None:
        """`sends_views` says that the ASGI server takes a memoryview as a body, as uvicorn does."""
        self.settings = settings
        self.metrics = metrics
        self.sends_views = sends_views
        self.threads = threads_for(settings, worker)
        self.budget = Budget(settings.max_run_bytes, settings.max_multiply_adds)
        self.plans: PlanCache[Plan] = PlanCache(settings.max_plans)
        self.draining = False
        self.held = 0  # Bytes of bodies and unread answers. Only the event loop changes it.
        self._refusal = refusal
        self._failure: Exception | None = None
        self._refused: list[Scanned] = []
        self._scanned = threading.Event()
        self._restored = threading.Event()
        self._closed = threading.Event()

        def report(admitted: int) -> None:
            metrics.running[worker] = min(admitted, self.threads)
            metrics.waiting[worker] = max(0, admitted - self.threads)

        report(0)
        reads = WorkQueue("read", _SIDE_THREADS, _SIDE_ROOM)
        self.queues = {
            Role.OPEN: reads,
            Role.READ: reads,
            Role.RUN: WorkQueue("inference", self.threads, settings.max_queue, report),
            Role.CHANGE: WorkQueue("change", _SIDE_THREADS, _SIDE_ROOM),
        }

    def open(self) -> None:
        """Open the store, and restore what it holds in the background."""
        target_name()  # A bad PACKWELL_TARGET should stop the start, not each request.
        settings = self.settings
        self.pool = ThreadPool(self.threads)
        self.store = Store(
            settings.store, read_only=settings.read_only, scratch=settings.scratch, pool=self.pool
        )
        threading.Thread(target=self._maintain, name="packwell-keeper", daemon=True).start()

    def wait_until_ready(self) -> None:
        self._restored.wait()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._closed.set()
        for queue in self.queues.values():
            queue.close()
        if self._restored.is_set():  # Otherwise the keeper still uses it, and exit will close it.
            self.store.close()

    @property
    def ready(self) -> bool:
        return self._restored.is_set() and not self._failure and not self.draining

    @property
    def scanned(self) -> bool:
        return self._scanned.is_set()

    def served(self, name: str, version: int | None) -> Served:
        """What answers to this name. At start, it first waits for `--models` to be read."""
        if not self._scanned.is_set():
            self._scanned.wait()
        if served := self.store.peek(name, version):
            return served
        with self._naming_refused_file(name, version):
            return self.store.get(name, version)

    def versions(self, name: str) -> list[Registration]:
        self._scanned.wait()
        with self._naming_refused_file(name, None):
            return self.store.registrations(name=name)

    def refused_files(self) -> list[Scanned]:
        """The files of `--models` that failed at start, and that nothing serves in place of."""
        if not self._refused:
            return []
        registered = {(record.name, record.version) for record in self.store.registrations()}
        return [file for file in self._refused if (file.name, file.version) not in registered]

    def report(self) -> Report:
        self.count_work()
        return self.metrics.report(
            lambda: {(r.name, r.version) for r in self.store.registrations()}
        )

    def count_work(self) -> None:
        self.metrics.work(work_seconds())

    def check_changeable(self) -> None:
        if self._refusal:
            raise InvalidState(self._refusal)
        if self.settings.read_only:
            raise InvalidState("the server runs with --read-only, and makes no changes")

    def check_room_for(self, size: int) -> None:
        if self.held + size > max(self.settings.max_queue_bytes, self.settings.max_request_bytes):
            raise Overloaded(f"the queue is full, with {self.held} bytes waiting; try again")

    @contextmanager
    def _naming_refused_file(self, name: str, version: int | None) -> Iterator[None]:
        try:
            yield
        except NotFound as error:
            for file in self.refused_files():
                if file.name == name and version in (None, file.version):
                    raise NotFound(
                        f"{error}; its file in --models was refused at start: {file.error}"
                    ) from None
            raise

    def _maintain(self) -> None:
        try:
            self._restore()
        except Exception as error:
            unforeseen = not isinstance(error, Error)
            event(logging.ERROR, "cannot become ready", exc_info=unforeseen, error=str(error))
            self._failure = error
        self._scanned.set()
        self._restored.set()
        while not self._closed.wait(_REFRESH_SECONDS):
            self.count_work()
            try:
                self.store.refresh()
            except Exception:
                event(logging.ERROR, "cannot refresh", exc_info=True)

    def _restore(self) -> None:
        if self.settings.models:
            results = self.store.sync_models(self.settings.models)
            self._refused = [result for result in results if result.error]
            _log_scan(results)
        self._scanned.set()
        # One damaged operator must not take the others out of service, so it is only logged.
        for failed in self.store.restore_all():
            event(logging.ERROR, "cannot restore", name=failed.name, error=failed.failure)
        self.count_work()
        event(logging.INFO, "ready", threads=self.threads, target=target_name())


def _log_scan(results: Iterable[Scanned]) -> None:
    for result in results:
        fields = {"name": result.name, "version": result.version, "file": str(result.path)}
        if result.error:
            event(logging.ERROR, "model failed", error=str(result.error), exc_info=False, **fields)
        elif result.action != "unchanged":
            event(logging.INFO, f"model {result.action}", exc_info=False, **fields)
