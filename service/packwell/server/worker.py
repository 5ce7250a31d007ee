"""Wires together the parts of one worker process. The transports reach them all through it."""

import logging
import threading
from collections.abc import Mapping
from contextlib import suppress

from packwell.operators import ThreadPool, cpu_quota, target_name, work_seconds
from packwell.operators.process import compile_listeners, planned_runs
from packwell.server.access import AccessPolicy, Gate, RateLimiter, Role
from packwell.server.context import RequestContext
from packwell.server.inference.execution import Executor
from packwell.server.inference.service import InferenceService
from packwell.server.inference.warm_up import WarmUpRunner
from packwell.server.logs import event
from packwell.server.management.changes import Management
from packwell.server.management.repository import ModelRepository
from packwell.server.management.startup import Startup
from packwell.server.model_folder import ModelFolder
from packwell.server.monitoring.compile_log import CompileLog
from packwell.server.monitoring.recorder import MetricsRecorder, Report
from packwell.server.monitoring.request_log import RequestLog
from packwell.server.monitoring.usage_writer import UsageWriter
from packwell.server.queues.call_queue import CallQueue
from packwell.server.settings import Settings
from packwell.server.transport.byte_account import ByteAccount, Reservation
from packwell.store import MemoryBudget, Store

# Reads and changes mostly wait on files and locks, and never hold up inference.
_MANAGEMENT_THREADS = 4
_MANAGEMENT_CAPACITY = 64
# Parsing mostly holds the GIL, so more threads would only keep the event loop waiting for it.
_TRANSLATION_THREADS = 2
# How long an idle worker may keep in memory what another has deleted or evicted.
_REFRESH_SECONDS = 0.5
_REFRESH_SECONDS_UNDER_BUDGET = 0.05


def threads_for(settings: Settings, worker_index: int) -> int:
    """Return a worker's share of the compute threads, which is at least one."""
    share, spare = divmod(settings.threads or cpu_quota(), settings.workers)
    return max(1, share + 1 if worker_index < spare else share)


class Worker:
    """Holds the parts that serve requests in one process. Call `open` before the first request.

    A transport has `gate` admit a request, and then awaits one of these from the event loop:

    - `inference`, to run a model or an operator;
    - `reads` or `changes`, to call a method of the request's `repository` or `management`;
    - `translations`, for parsing or encoding of its own that is too long for the event loop.

    The workers of a server share `metrics`, `budget` and `rates`. With `refusal`, every change is
    refused with that message. `store` has every name, unless a call is told the principal.
    """

    store: Store
    inference: InferenceService
    gate: Gate
    folder: ModelFolder
    warm_ups: WarmUpRunner
    startup: Startup

    def __init__(
        self,
        settings: Settings,
        index: int = 0,
        *,
        metrics: MetricsRecorder | None = None,
        budget: MemoryBudget | None = None,
        rates: RateLimiter | None = None,
        refusal: str | None = None,
    ) -> None:
        self.settings = settings
        self.access = AccessPolicy(settings, refusal)
        self.account = ByteAccount(settings.max_queue_bytes)
        self.metrics = metrics or MetricsRecorder(1, settings.max_model_series)
        self.request_log = RequestLog()
        self.reads = CallQueue("read", _MANAGEMENT_THREADS, _MANAGEMENT_CAPACITY)
        self.changes = CallQueue(
            "change", _MANAGEMENT_THREADS, _MANAGEMENT_CAPACITY, after_call=self._publish_counts
        )
        self.translations = CallQueue(
            "translation", _TRANSLATION_THREADS, settings.max_queue + 4 * _MANAGEMENT_CAPACITY
        )
        self.draining = False
        self._index = index
        self._threads = threads_for(settings, index)
        self._budget = budget
        self._rates = rates or RateLimiter()
        self._compile_log = CompileLog()
        if budget:
            budget.join(index)

    def open(self) -> None:
        """Open the store, and start the threads that restore its models and keep it fresh."""
        target_name()  # A bad PACKWELL_TARGET should stop the start, not each request.
        compile_listeners.append(self._compile_log)
        self.request_log.open()
        settings = self.settings
        executor = Executor(ThreadPool(self._threads), settings)
        self.store = store = Store(
            settings.store,
            read_only=settings.read_only,
            scratch=settings.scratch,
            pool=executor.pool,
            memory_budget=self._budget or settings.memory_budget,
            remote=settings.remote,
            max_store_bytes=settings.max_store_bytes,
        )
        self.gate = Gate(self.access, store.keys, self._rates)
        self.folder = folder = ModelFolder(store, settings.models, logs_configs=self._index == 0)
        self.warm_ups = warm_ups = WarmUpRunner(store, executor, settings.max_request_bytes)
        self.inference = InferenceService(
            store,
            folder,
            executor,
            self.metrics,
            worker_index=self._index,
            max_queue=settings.max_queue,
        )
        self._usage_writer = UsageWriter(store.usage, settings.usage_days)
        self._closed = threading.Event()
        self.startup = Startup(store, folder, warm_ups, self._announce_ready, self._closed)
        self.startup.start()
        threading.Thread(target=self._maintain, name="packwell-maintenance", daemon=True).start()

    def close(self) -> None:
        """Stop the threads, and close the store. A second call does no harm."""
        for queue in (self.inference.queue, self.reads, self.changes, self.translations):
            queue.close()
        self._closed.set()
        self.gate.close()
        self._usage_writer.close()
        if self.startup.has_ended:  # Otherwise its thread uses the store, and exit will close it.
            self.store.close()
        self.request_log.close()
        with suppress(ValueError):
            compile_listeners.remove(self._compile_log)

    @property
    def ready(self) -> bool:
        return self.startup.ready and not self.draining

    def check_room(self, role: Role, model: str) -> None:
        """Raise if the queue of `role` is full, so that a transport need not read a body."""
        if role is Role.RUN:
            self.inference.queue.check_room(model)
        elif role is Role.CHANGE:
            self.changes.check_room()
        else:
            self.reads.check_room()

    def new_reservation(self, role: Role, model: str) -> Reservation:
        """Open a request's part of `account`. All changes are one tenant, as are all reads."""
        return Reservation(self.account, model if role is Role.RUN else f"/{role.name}")

    def metrics_report(self) -> Report:
        """Return the counts of all workers, after bringing this one's up to date. It blocks."""
        self._publish_counts()
        return self.metrics.report(self.store.catalogue.existing)

    def _publish_counts(self) -> None:
        """Copy the counts that this process keeps for itself into the shared metrics."""
        self.metrics.held_bytes[self._index] = self.account.held
        self.metrics.record_totals({**work_seconds(), **planned_runs, **self.store.load_counts})

    def _announce_ready(self) -> None:
        self._publish_counts()
        self._compile_log.tick()
        # Only now is the remote's URL known to hold no password.
        remote = self.settings.remote
        event(logging.INFO, "ready", threads=self._threads, target=target_name(), remote=remote)

    def _maintain(self) -> None:
        """Until the worker closes, publish its counts and free what other workers have removed."""
        closed = self._closed
        self.startup.decided.wait()
        seconds = _REFRESH_SECONDS_UNDER_BUDGET if self.store.budget else _REFRESH_SECONDS
        while not closed.wait(seconds):
            self._publish_counts()
            self._compile_log.tick()
            try:
                self.store.refresh()
            except Exception:
                event(logging.ERROR, "cannot refresh", exc_info=True)


class WorkerRequest(RequestContext):
    """A request that a worker serves. It reaches the store only as its principal."""

    reservation: Reservation

    def __init__(self, worker: Worker, headers: Mapping[str, str], peer: str | None) -> None:
        super().__init__(headers, peer)
        self.worker = worker

    @property
    def repository(self) -> ModelRepository:
        worker = self.worker
        return ModelRepository(worker.store, worker.folder, worker.metrics, self.principal)

    @property
    def management(self) -> Management:
        worker = self.worker
        return Management(worker.store, worker.folder, worker.warm_ups, worker.metrics, self)

    async def admit(self, role: Role, takes_keys: bool, *, counts: bool = True) -> None:
        """Pass the gate. A key's bytes are one tenant's, however many models it has."""
        await self.worker.gate.admit(self, role, takes_keys, counts=counts)
        if self.key_name and not self.reservation.size:
            self.reservation.tenant = f"/key/{self.key_name}"
