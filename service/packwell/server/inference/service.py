"""Takes an inference from a transport through the queue to its model, and records its times."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from time import perf_counter_ns
from typing import Any, NamedTuple, TypeVar

from packwell.errors import Cancelled, Error, NotFound
from packwell.operators import Budget, Plan
from packwell.server.context import RequestContext, current_request
from packwell.server.inference.execution import Executor
from packwell.server.inference.quick_runs import QuickRuns
from packwell.server.inference.requests import Codec, InferenceJob, InferenceRequest, SetupJob
from packwell.server.inference.signature import is_batched
from packwell.server.model_folder import ModelFolder
from packwell.server.monitoring.recorder import MetricsRecorder, Phases
from packwell.server.queues.work_queue import WorkQueue
from packwell.store import LoadWaits, Registration, Servable, Store, check_name
from packwell.wire.tensors import Layout

Encoded = TypeVar("Encoded")


class _Times(NamedTuple):
    """When a request was queued, when a thread took it, and when its model was in memory."""

    queued: int
    started: int
    loaded: int


class InferenceService:
    """Runs one worker's inference requests. Call its coroutines from one event loop.

    A request whose like is known to be quick runs at once on the event loop. Any other waits in
    `queue` as an `InferenceJob`, and a thread then loads its model, decodes, runs and encodes it.
    """

    def __init__(
        self,
        store: Store,
        folder: ModelFolder,
        executor: Executor,
        metrics: MetricsRecorder,
        *,
        worker_index: int,
        max_queue: int,
    ) -> None:
        self._store = store
        self._folder = folder
        self._executor = executor
        self._metrics = metrics
        self._quick_runs = QuickRuns(executor.limits)
        report = partial(metrics.record_queue_length, worker_index)
        report(0, 0)  # A worker that died may have left its counts behind.
        self.queue: WorkQueue[InferenceJob | SetupJob] = WorkQueue(
            "inference", self._perform, executor.pool.threads, max_queue, report
        )

    async def infer(
        self,
        name: str,
        codec: Codec[Encoded],
        version: int | None = None,
        *,
        only_operator: bool = False,
    ) -> Encoded:
        """Run a model or an operator on the request that `codec` holds, and return its answer."""
        check_name(name)
        if codec.is_light and (servable := self._quick_servable(name, version, only_operator)):
            with suppress(Error):  # The run on a thread will meet the error again, and count it.
                now = perf_counter_ns()
                request = codec.decode(servable.registration)
                if not request.call and self._quick_runs.is_quick(servable, request):
                    context = current_request.get() or RequestContext()
                    times = _Times(now, now, now)
                    budget = self._quick_runs.budget
                    return self._run(servable, codec, request, context, times, budget)
        answer: Encoded = await self.queue.submit(InferenceJob(name, version, only_operator, codec))
        return answer

    async def set_up(
        self, name: str, inputs: Mapping[str, Layout], parameters: Mapping[str, Any]
    ) -> Plan:
        """Plan an operator for the shapes of these inputs, and keep the plan for later runs."""
        plan: Plan = await self.queue.submit(SetupJob(name, inputs, parameters))
        return plan

    def _quick_servable(
        self, name: str, version: int | None, only_operator: bool
    ) -> Servable | None:
        """Return the model or operator if the event loop may run it now, or None. Never block."""
        # Under a memory budget, even holding a loaded model may have to wait.
        if self._store.budget or self.queue.has_waiting(name) or not self._folder.scanned.is_set():
            return None
        servable = self._store.peek(name, version)
        if servable is None or not self._quick_runs.has_any(servable):
            return None
        if only_operator and servable.registration.kind != "operator":
            return None
        return servable

    def _perform(self, job: InferenceJob | SetupJob) -> object:
        """Do a job on one of the queue's threads, and return its answer."""
        if isinstance(job, InferenceJob):
            return self._load_and_run(job)
        waits = LoadWaits(ended=self._metrics.record_load_wait)
        with self._loaded(job.operator, None, waits, only_operator=True) as servable:
            return self._executor.set_up(servable, job.inputs, job.parameters)

    def _load_and_run(self, job: InferenceJob) -> object:
        """Load a job's model if need be, and run the job. Count a failure against that model."""
        started = perf_counter_ns()
        waits = LoadWaits(partial(self._wait_for_memory, job), self._metrics.record_load_wait)
        with self._loaded(job.model, job.version, waits, job.only_operator) as servable:
            self.queue.unblock(job)
            times = _Times(job.queued_ns, started, perf_counter_ns())
            try:
                request = job.codec.decode(servable.registration)
                budget = self._executor.cancellable_budget(job.cancellation)
                return self._run(servable, job.codec, request, job.context, times, budget)
            except Cancelled:
                raise  # A client that has left is no failure of the model.
            except Exception:
                elapsed = perf_counter_ns() - job.context.arrived_ns
                self._metrics.record_failure((servable.name, servable.version), elapsed)
                raise

    def _wait_for_memory(self, job: InferenceJob) -> None:
        """Let other jobs start while the memory budget has no room for this job's model."""
        job.cancellation.check()
        self.queue.block(job)

    @contextmanager
    def _loaded(
        self, name: str, version: int | None, waits: LoadWaits, only_operator: bool
    ) -> Iterator[Servable]:
        """Keep a model or an operator loaded. At start, a model waits for the model folder."""
        if not (only_operator or self._folder.scanned.is_set()):
            self._folder.scanned.wait()
        with ExitStack() as stack:
            try:
                servable = stack.enter_context(self._store.running(name, version, waits))
            except NotFound as error:
                raise self._folder.explain(error, name, version) from None
            if only_operator and servable.registration.kind != "operator":
                raise NotFound(f"{name!r} is a model: call it at /v2/models/{name}/infer")
            yield servable

    def _run(
        self,
        servable: Servable,
        codec: Codec[Encoded],
        request: InferenceRequest,
        context: RequestContext,
        times: _Times,
        budget: Budget,
    ) -> Encoded:
        """Compute and encode the answer to a decoded request, and record how long each took."""
        decoded = perf_counter_ns()
        registration = servable.registration
        context.model = registration.name, registration.version
        response = self._executor.run(servable, request, budget)
        computed = perf_counter_ns()
        is_on_loop = budget is self._quick_runs.budget
        if is_on_loop and context.answers_in_text:
            self._quick_runs.check_text(response)
        answer = codec.encode(response)
        ended = perf_counter_ns()

        queued, started, loaded = times
        if codec.is_light and not request.call:  # Tokenizing is never done on the event loop.
            self._quick_runs.record(servable, request, ended - loaded, is_on_loop)
        context.phases = (
            ("queue", queued, started),
            ("load", started, loaded),
            ("compute", decoded, computed),
        )
        phases = Phases(started - queued, decoded - started, computed - decoded, ended - computed)
        batch_size = _batch_size(registration, request)
        self._metrics.record_success(context.model, batch_size, phases, ended - context.arrived_ns)
        return answer


def _batch_size(registration: Registration, request: InferenceRequest) -> int:
    """Return how many inferences a request counts as in the statistics."""
    if request.call:
        return len(request.call.inputs)
    first = next(iter(request.inputs.values()), None)
    if first is None or not first.ndim or not is_batched(registration):
        return 1
    return len(first)
