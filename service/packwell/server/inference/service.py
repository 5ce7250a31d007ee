"""One worker's service, on arrays and records. Transports sit above it, and the store below.

Access, admission and metrics are all here, so a transport only translates. It calls `authorize`,
then one coroutine, which waits in the queue of its role and runs on that queue's threads.
"""

import logging
from collections.abc import Callable, Collection, Coroutine, Mapping
from contextlib import suppress
from functools import partial, wraps
from itertools import groupby
from time import perf_counter_ns
from typing import IO, Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from packwell.cache import CacheStats, EntryInfo
from packwell.errors import Cancelled, Error, InvalidState
from packwell.operators import (
    Budget,
    Cancellation,
    Plan,
    ThreadPool,
    cpu_quota,
    target_name,
    work_seconds,
)
from packwell.operators.process import compile_listeners, planned_runs
from packwell.server import access
from packwell.server.access import Role
from packwell.server.context import RequestContext, current_request
from packwell.server.inference.execution import Codec, Executor, InferenceRequest
from packwell.server.inference.quick_runs import QuickRuns
from packwell.server.inference.signature import is_batched
from packwell.server.management.repository import Description, IndexEntry, ModelManager
from packwell.server.monitoring import prometheus
from packwell.server.monitoring.compile_log import CompileLog
from packwell.server.monitoring.recorder import MetricsRecorder, Phases, Report, Series
from packwell.server.monitoring.tracing import Tracer
from packwell.server.queues.work_queue import WorkQueue
from packwell.server.settings import Settings
from packwell.server.transport.byte_account import ByteAccount, Reservation
from packwell.store import (
    Destination,
    LoadWaits,
    MemoryBudget,
    NewVersion,
    Registered,
    Registration,
    Servable,
    Store,
    check_name,
)
from packwell.wire.tensors import Layout

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

# Reads and changes mostly wait on files and locks, and never hold up inference.
_SIDE_THREADS = 4
_SIDE_ROOM = 64
# Parsing mostly holds the GIL, so more threads would only keep the event loop waiting for it.
_TRANSLATING_THREADS = 2


def threads_for(settings: Settings, worker: int) -> int:
    """This worker's share of the compute threads: at least one."""
    share, spare = divmod(settings.threads or cpu_quota(), settings.workers)
    return max(1, share + (worker < spare))


def _queued(
    role: Role,
) -> Callable[
    [Callable[Concatenate["InferenceService", Arguments], Result]],
    Callable[Concatenate["InferenceService", Arguments], Coroutine[Any, Any, Result]],
]:
    """Make a blocking method into a coroutine that runs it in the queue of `role`."""

    def decorate(method: Any) -> Any:
        @wraps(method)
        async def submit(service: "InferenceService", *arguments: Any, **keywords: Any) -> Any:
            if role is Role.CHANGE:
                service.check_changeable()
            return await service.submit(role, partial(method, service, *arguments, **keywords))

        return submit

    return decorate


class InferenceService:
    """Call `open`, and then its coroutines from one event loop. They raise only `pw.Error`s.

    With `refusal`, every change is refused with that message. Workers share `metrics` and `budget`.
    """

    def __init__(
        self,
        settings: Settings,
        metrics: MetricsRecorder | None = None,
        worker: int = 0,
        *,
        refusal: str | None = None,
        budget: MemoryBudget | None = None,
    ) -> None:
        self.settings = settings
        self.metrics = metrics or MetricsRecorder(1, settings.max_model_series)
        self._memory_budget = budget
        if budget:
            budget.join(worker)
        self.account = ByteAccount(settings.max_queue_bytes)
        self.draining = False
        self._refusal, self._worker = refusal, worker
        self._tracer: Tracer | None = None
        self._compile_log = CompileLog()
        self._threads = threads = threads_for(settings, worker)
        report = partial(self.metrics.queue_length, worker)
        report(0, 0)
        self._queues = {
            Role.READ: WorkQueue("read", _SIDE_THREADS, _SIDE_ROOM),
            Role.RUN: WorkQueue("inference", threads, settings.max_queue, report),
            Role.CHANGE: WorkQueue("change", _SIDE_THREADS, _SIDE_ROOM),
        }
        room = settings.max_queue + 4 * _SIDE_ROOM
        self._translations = WorkQueue("translation", _TRANSLATING_THREADS, room)

    def open(self) -> None:
        """Open the store, and restore what it holds in the background."""
        target_name()  # A bad PACKWELL_TARGET should stop the start, not each request.
        compile_listeners.append(self._compile_log)
        settings, pool = self.settings, ThreadPool(self._threads)
        limits = settings.max_run_bytes, settings.max_multiply_adds, settings.max_loop_iterations
        budget, self._new_budget = Budget(*limits), partial(Budget, *limits)
        self._executor = Executor(pool, budget, settings.max_plans)
        self._quick, self._tracer = QuickRuns(budget), Tracer.from_environment()
        self._models = ModelManager(
            settings, self._executor, self._tick, self._memory_budget, self._worker
        )
        self._models.start()

    def wait_until_ready(self) -> None:
        self._models.wait_until_ready()

    def close(self) -> None:
        for queue in (*self._queues.values(), self._translations):
            queue.close()
        self._models.close()
        if tracer := self._tracer:
            self._tracer = None
            tracer.close()
        with suppress(ValueError):  # It may be closed twice.
            compile_listeners.remove(self._compile_log)

    @property
    def ready(self) -> bool:
        return self._models.ready and not self.draining

    @property
    def store(self) -> Store:
        return self._models.store

    # Access and admission

    def authorize(self, role: Role, headers: Mapping[str, str], peer: str | None) -> None:
        """Raise unless a request with these headers, from the address `peer`, may take `role`."""
        changes = role is Role.CHANGE
        if changes and not (self.settings.token or self.settings.admin_token):
            self.check_changeable()  # First, or the advice would be to set a token.
        access.check(role, self.settings, headers, peer)
        if changes:
            self.check_changeable()

    def check_changeable(self) -> None:
        if self._refusal:
            raise InvalidState(self._refusal)
        if self.settings.read_only:
            raise InvalidState("the server runs with --read-only, and makes no changes")

    def check_room(self, role: Role, model: str) -> None:
        """Raise if the queue of `role` is full, so that a transport need not read a body."""
        self._queues[role].check_room(model if role is Role.RUN else "")

    def reservation(self, role: Role, model: str) -> Reservation:
        """Open a request's part of the account. All changes are one tenant, as are all reads."""
        return Reservation(self.account, model if role is Role.RUN else f"/{role.name}")

    def count(self, request: RequestContext, method: str, route: str, status: int) -> None:
        self.metrics.request(method, route, status, perf_counter_ns() - request.arrived_ns)

    def report(
        self,
        request: RequestContext,
        method: str,
        route: str,
        path: str,
        status: int,
        is_routine: bool,
    ) -> None:
        """Trace and log a request that has ended. Machines send routine ones every few seconds."""
        if self._tracer and not is_routine:
            self._tracer.record(request, f"{method} {route}", status)
        request.log(logging.DEBUG if is_routine else logging.INFO, method, path, status)

    async def submit(self, role: Role, work: Callable[[], Result]) -> Result:
        """Run blocking work in the queue of `role`."""
        try:
            return await self._queues[role].run(work)
        finally:
            if role is Role.CHANGE:
                self._count_work()

    async def translate(self, work: Callable[[], Result], tenant: str = "") -> Result:
        """Run a transport's own parsing or encoding, where it is too long for the event loop."""
        return await self._translations.run(work, tenant)

    # Inference

    async def infer(self, name: str, codec: Codec[Result], version: int | None = None) -> Result:
        """Run a model or an operator. `codec` may be a plain `InferenceRequest`."""
        return await self._infer(name, version, codec)

    async def run_operator(self, name: str, codec: Codec[Result]) -> Result:
        """As `infer`, but a model's name is not found."""
        return await self._infer(name, None, codec, only_operator=True)

    @_queued(Role.RUN)
    def set_up(self, name: str, inputs: Mapping[str, Layout], options: Mapping[str, Any]) -> Plan:
        with self._models.running(
            name, None, LoadWaits(ended=self.metrics.load_wait), True
        ) as served:
            return self._executor.set_up(served, inputs, options)

    async def _infer(
        self, name: str, version: int | None, codec: Codec[Result], only_operator: bool = False
    ) -> Result:
        check_name(name)
        context, queue = current_request.get() or RequestContext(), self._queues[Role.RUN]
        queued = perf_counter_ns()
        # Under a memory budget, even holding a loaded model may have to wait.
        if codec.is_light and not (self.store.budget or queue.has_waiting(name)):
            served = self._models.peek(name, version, only_operator)
            if served and self._quick.has_any(served):
                with suppress(Error):  # The usual way will meet it again, and count it.
                    request = codec.decode(served.registration)
                    if self._quick.has(served, request):
                        times = queued, queued, queued
                        return self._run(served, codec, request, context, times, self._quick.budget)

        cancellation = Cancellation()

        def lacks_room() -> None:
            cancellation.check()
            queue.block_current_job()

        def work() -> Result:
            picked, waits = perf_counter_ns(), LoadWaits(lacks_room, self.metrics.load_wait)
            with self._models.running(name, version, waits, only_operator) as served:
                queue.unblock_current_job()
                times = queued, picked, perf_counter_ns()
                try:
                    request = codec.decode(served.registration)
                    budget = self._new_budget(cancellation=cancellation)
                    return self._run(served, codec, request, context, times, budget)
                except Cancelled:
                    raise  # A client that has left is no failure of the model.
                except Exception:
                    spent = perf_counter_ns() - context.arrived_ns
                    self.metrics.failure((served.name, served.version), spent)
                    raise

        return await queue.run(work, name, codec.nbytes, codec.urgency, cancellation.cancel)

    def _run(
        self,
        served: Servable,
        codec: Codec[Result],
        request: InferenceRequest,
        context: RequestContext,
        times: tuple[int, int, int],
        budget: Budget,
    ) -> Result:
        record, (queued, picked, loaded), decoded = served.registration, times, perf_counter_ns()
        context.model = record.name, record.version
        response = self._executor.run(served, request, budget)
        computed, was_quick = perf_counter_ns(), budget is self._quick.budget
        if was_quick and context.answers_in_text:
            self._quick.check_text(response)
        encoded = codec.encode(response)
        ended = perf_counter_ns()
        if codec.is_light:
            self._quick.note(served, request, ended - loaded, was_quick)
        context.phases = (
            ("queue", queued, picked),
            ("load", picked, loaded),
            ("compute", decoded, computed),
        )
        phases = Phases(picked - queued, decoded - picked, computed - decoded, ended - computed)
        first = next(iter(request.inputs.values()), None)
        rows = len(first) if first is not None and first.ndim and is_batched(record) else 1
        self.metrics.success(context.model, rows, phases, ended - context.arrived_ns)
        return encoded

    # Metadata, readiness and statistics

    @_queued(Role.READ)
    def metadata(self, name: str, version: int | None = None) -> Description:
        return self._models.describe(name, version)

    @_queued(Role.READ)
    def check_model_ready(self, name: str, version: int | None = None) -> None:
        """Raise the reason why a model or an operator cannot answer, if there is one."""
        self._models.check_ready(name, version)

    @_queued(Role.READ)
    def statistics(
        self,
        name: str | None = None,
        version: int | None = None,
        after: str = "",
        limit: int | None = None,
    ) -> list[tuple[Registration, Series]]:
        """The counts of all workers: for a page of names, for a name's versions, or for one."""
        if name is not None and version is not None:
            records = [self.store.registration(name, version)]
        else:
            records = self.store.registrations(name=name, after=after, limit=limit)
        return [(each, self.metrics.series((each.name, each.version))) for each in records]

    @_queued(Role.READ)
    def prometheus_text(self) -> bytes:
        return prometheus.exposition(self.store, self.counts(), self.metrics, self.settings)

    def counts(self) -> Report:
        """Those of all workers. It blocks."""
        self._count_work()
        return self.metrics.report(self.store.catalogue.existing)

    def _tick(self) -> None:
        self._count_work()
        self._compile_log.tick()

    def _count_work(self) -> None:
        self.metrics.held_bytes[self._worker] = self.account.held
        self.metrics.work({**work_seconds(), **planned_runs, **self.store.load_counts})

    # The repository. `kind` is "operator" or "model".

    @_queued(Role.READ)
    def index(self, after: str = "", limit: int | None = None) -> list[IndexEntry]:
        return self._models.index(after, limit)

    @_queued(Role.READ)
    def describe(self, kind: str, name: str, version: int | None = None) -> Description:
        versions = self.store.catalogue.versions(name)
        highest = versions[-1] if versions else None
        return Description(self.store.registration(name, version or highest, kind=kind), versions)

    @_queued(Role.READ)
    def describe_all(
        self, kind: str, after: str = "", limit: int | None = None
    ) -> list[Description]:
        """The highest version of each name."""
        by_name = groupby(
            self.store.registrations(kind, after=after, limit=limit), lambda record: record.name
        )
        return [Description.of(list(versions)) for _, versions in by_name]

    @_queued(Role.CHANGE)
    def put_operator(
        self,
        name: str,
        type_: str,
        parameters: Mapping[str, object],
        tensors: Mapping[str, np.ndarray],
        cache: str,
        create_only: bool = False,
    ) -> Registered:
        return self.store.put_operator(
            name, type_, parameters, tensors, cache=cache, create_only=create_only
        )

    @_queued(Role.READ)
    def check_destination(self, to: Destination) -> None:
        """Raise what a put would for its cache or its name, so that nothing need be sent."""
        self.store.uploads.check_destination(to)

    @_queued(Role.CHANGE)
    def missing_parts(self, digests: Collection[str]) -> list[str]:
        return self.store.uploads.missing_parts(digests)

    @_queued(Role.CHANGE)
    def put_model(
        self,
        name: str,
        file: IO[bytes],
        cache: str,
        version: NewVersion = None,
        *,
        create_only: bool = False,
        in_parts: bool = False,
    ) -> tuple[bool, Description]:
        """Register an ONNX file and close it. Return whether the version is new, and the model."""
        store, limit = self.store, self.settings.max_model_bytes
        with file:  # Closed here: freeing gigabytes of disk would stall the event loop.
            if in_parts:
                made = store.put_parts(Destination(name, version, cache, create_only), file, limit)
            else:
                made = store.put_model(
                    name, file, cache=cache, version=version, create_only=create_only
                )
        return self._described(made)

    @_queued(Role.CHANGE)
    def put_adapter(
        self, /, name: str, files: tuple[bytes, bytes], **options: Any
    ) -> tuple[bool, Description]:
        """As `put_model`. The options are those of `Store.put_adapter`."""
        return self._described(self.store.put_adapter(name, files, **options))

    def _described(self, made: Registered) -> tuple[bool, Description]:
        versions = self.store.catalogue.versions(made.registration.name)
        return made.created, Description(made.registration, versions)

    @_queued(Role.CHANGE)
    def delete(self, kind: str, name: str, version: int | None = None) -> None:
        """Delete one version or all, with their metrics."""
        gone = [version] if version else [r.version for r in self.store.registrations(kind, name)]
        self.store.delete(name, kind=kind, version=version)
        self.metrics.forget([(name, number) for number in gone])

    @_queued(Role.CHANGE)
    def load(self, name: str, parameters: Mapping[str, str | bytes]) -> None:
        """The parameters are the protocol's: `config` as JSON, and each `file:PATH`."""
        self._models.load(name, parameters)

    @_queued(Role.CHANGE)
    def unload(self, name: str) -> None:
        self.store.unload(name)

    # Caches

    @_queued(Role.READ)
    def caches(self) -> dict[str, CacheStats]:
        return self.store.caches.all_stats()

    @_queued(Role.READ)
    def cache(self, name: str) -> CacheStats:
        return self.store.caches.stats(name)

    @_queued(Role.READ)
    def cache_entries(self, name: str, after: str, limit: int) -> list[EntryInfo]:
        return self.store.caches.entries(name, after=after, limit=limit)

    @_queued(Role.CHANGE)
    def put_cache(self, name: str, max_bytes: int | None, create_only: bool = False) -> CacheStats:
        self.store.caches.put(name, max_bytes, create_only=create_only)
        return self.store.caches.stats(name)

    @_queued(Role.CHANGE)
    def finalize_cache(self, name: str, kind: str) -> CacheStats:
        return self.store.caches.finalize(name, kind)

    @_queued(Role.CHANGE)
    def prune_cache(self, name: str) -> CacheStats:
        return self.store.caches.prune(name)

    @_queued(Role.CHANGE)
    def delete_cache(self, name: str) -> None:
        self.store.caches.delete(name)
