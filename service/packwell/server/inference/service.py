"""Takes an inference from a transport through the queue to its model, and records its times."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from time import perf_counter_ns
from typing import Any, TypeVar

from packwell.errors import Cancelled, Error, InvalidState, NotFound, TooLarge
from packwell.operators import Plan
from packwell.server.context import RequestContext, current_request
from packwell.server.inference.execution import Executor, merge_key
from packwell.server.inference.jobs import InferenceJob, ModelName, SetupJob
from packwell.server.inference.merging import MergedRun, Step, Steps, queue_delay_ns
from packwell.server.inference.metering import CallMeter
from packwell.server.inference.quick_runs import QuickRuns
from packwell.server.inference.requests import Codec, InferenceRequest, InferenceResponse
from packwell.server.inference.signature import is_batched, title
from packwell.server.model_folder import ModelFolder
from packwell.server.monitoring.recorder import MetricsRecorder, Phases
from packwell.server.queues.fair_queue import UNKNOWN
from packwell.server.queues.work_queue import UNFINISHED, Job, Urgency, WorkQueue
from packwell.store import LoadWaits, Registration, Servable, Store, check_name
from packwell.wire.tensors import Layout

Encoded = TypeVar("Encoded")


class _NotNow(Exception):
    """A model is not in memory, and the thread that would wait for it has others' work to do."""


def _give_up() -> None:
    raise _NotNow


_ONLY_IF_LOADED = LoadWaits(lacks_room=_give_up, must_load=_give_up)


class InferenceService:
    """Runs one worker's inference requests. Call its coroutines from one event loop.

    A request whose like is known to be quick runs at once on the event loop. Any other waits in
    `queue` as an `InferenceJob`, and a thread then loads its models, decodes, runs and encodes it:
    alone, or in one `MergedRun` or several.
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
        self._steps = Steps(self._prepare_follower, self._conclude, self._counting_failure)
        report = partial(metrics.record_queue_length, worker_index)
        report(0, 0)  # A worker that died may have left its counts behind.
        self.queue: WorkQueue[Job] = WorkQueue(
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
        context = _checked_request([name])
        if codec.is_light and (servable := self._quick_servable(name, version, only_operator)):
            with suppress(Error):  # The run on a thread will meet the error again, and count it.
                now = perf_counter_ns()
                request = codec.decode(servable.registration)
                if not request.call and self._quick_runs.is_quick(servable, request):
                    return self._run_on_loop(context, servable, codec, request, now)
        return await self._submit(context, [(name, version)], only_operator, codec)

    async def infer_all(self, models: Sequence[ModelName], codec: Codec[Encoded]) -> Encoded:
        """Run each of these models on the texts or pictures that `codec` holds."""
        context = _checked_request([name for name, _ in models])
        return await self._submit(context, models, False, codec)

    async def set_up(
        self, name: str, inputs: Mapping[str, Layout], parameters: Mapping[str, Any]
    ) -> Plan:
        """Plan an operator for the shapes of these inputs, and keep the plan for later runs."""
        _checked_request([name])
        plan: Plan = await self.queue.submit(SetupJob(name, inputs, parameters))
        return plan

    async def _submit(
        self,
        context: RequestContext,
        models: Sequence[ModelName],
        only_operator: bool,
        codec: Codec[Encoded],
    ) -> Encoded:
        meter = CallMeter(self._store.usage, context.principal.name)
        with meter:
            answer: Encoded = await self.queue.submit(
                self._job(models, only_operator, codec, meter)
            )
        return answer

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

    def _job(
        self,
        models: Sequence[ModelName],
        only_operator: bool,
        codec: Codec[object],
        meter: CallMeter,
    ) -> InferenceJob:
        """Make a job, with what is known without blocking of the runs that it could share."""
        job = InferenceJob(models, only_operator, codec, meter)
        if len(models) == 1 and not only_operator and self._folder.scanned.is_set():
            servable = self._store.peek(*models[0])
            job.merge_key = merge_key(servable) if servable else UNKNOWN
            if servable and job.merge_key is not None:
                job.waits_for_followers = queue_delay_ns(servable) > 0
        return job

    def _run_on_loop(
        self,
        context: RequestContext,
        servable: Servable,
        codec: Codec[Encoded],
        request: InferenceRequest,
        arrived: int,
    ) -> Encoded:
        decoded = perf_counter_ns()
        context.model = servable.name, servable.version
        response = self._executor.run(servable, request, self._quick_runs.budget)
        computed = perf_counter_ns()
        if context.answers_in_text:
            self._quick_runs.check_text(response)
        answer = codec.encode(response)
        ended = perf_counter_ns()
        self._quick_runs.record(servable, request, ended - arrived, was_on_loop=True)
        context.phases = (
            ("queue", arrived, arrived),
            ("load", arrived, arrived),
            ("compute", decoded, computed),
        )
        phases = Phases(0, decoded - arrived, computed - decoded, ended - computed)
        rows = _batch_size(servable.registration, request)
        self._metrics.record_success(context.model, rows, phases, ended - context.arrived_ns)
        self._store.usage.add(
            context.principal.name,
            servable.name,
            requests=1,
            tokens=sum(response.tokens),
            compute_ns=phases.compute_infer,
        )
        return answer

    # On the queue's threads

    def _perform(self, job: Job) -> object:
        """Give a job a turn, and return its answer or `UNFINISHED`."""
        waits = LoadWaits(ended=self._metrics.record_load_wait)
        if isinstance(job, SetupJob):
            with ExitStack() as holds:
                servable = self._held(holds, (job.operator, None), waits, only_operator=True)
                return self._executor.set_up(servable, job.inputs, job.parameters)
        assert isinstance(job, InferenceJob)
        if not job.computation:
            let_others_start = partial(self._let_others_start, job)
            self._load(
                job, waits._replace(lacks_room=let_others_start, must_fetch=let_others_start)
            )
            if (answer := self._counting_failure(self._begin, job)) is not UNFINISHED:
                return answer
        if job.computation:
            MergedRun(job, self.queue, self._executor, self._metrics, self._steps).perform()
        return job.result

    def _load(self, job: InferenceJob, waits: LoadWaits) -> None:
        """Hold the next of a job's models, and as many more as the memory budget has room for."""
        job.taken_ns, job.merge_key = job.taken_ns or perf_counter_ns(), None
        first, *others = job.models[len(job.results) :]
        servables = [self._held(job.holds, first, waits, job.only_operator)]
        if others:
            without_waiting = waits._replace(lacks_room=_give_up)  # Its own may hold the room.
            with suppress(_NotNow):
                for model in others:
                    servables.append(self._held(job.holds, model, without_waiting))
        self.queue.unblock(job)
        job.servables, job.loaded_ns = servables, perf_counter_ns()
        job.context.model = servables[0].name, servables[0].version
        job.meter.note(len(job.results), [servable.name for servable in servables])

    def _let_others_start(self, job: InferenceJob) -> None:
        """Give up a job's turn while it waits for room in the memory budget, or for a bucket."""
        job.cancellation.check()
        self.queue.block(job)

    def _held(
        self, holds: ExitStack, model: ModelName, waits: LoadWaits, only_operator: bool = False
    ) -> Servable:
        """Keep a model or an operator loaded. At start, a model waits for the model folder."""
        if not (only_operator or self._folder.scanned.is_set()):
            self._folder.scanned.wait()
        name, version = model
        try:
            servable = holds.enter_context(self._store.running(name, version, waits))
        except (InvalidState, NotFound, TooLarge) as error:
            if waits is not _ONLY_IF_LOADED:  # A follower meets the error again in its own turn.
                self._count_refusal(model)
            if isinstance(error, NotFound):
                raise self._folder.explain(error, name, version) from None
            raise
        if only_operator and servable.registration.kind != "operator":
            raise NotFound(f"{name!r} is a model: call it at /v2/models/{name}/infer")
        return servable

    def _count_refusal(self, model: ModelName) -> None:
        """Count a failure of a version that is registered, and is unloaded or cannot be loaded."""
        name, version = model
        catalogue = self._store.catalogue
        number = version or catalogue.promoted_or_highest(name)
        if number and catalogue.existing([(name, number)]):
            self._metrics.record_failure((name, number), 0)

    def _prepare_follower(self, leader: InferenceJob, job: InferenceJob) -> None:
        """Give a job its computation, if its model is in memory and has the leader's trunk."""
        if job.computation:
            return
        with suppress(_NotNow):
            self._load(job, _ONLY_IF_LOADED)
            job.merge_key = merge_key(job.servables[0])
        if job.merge_key == leader.merge_key:
            self._decode(job)
        if not job.computation or job.computation.workload.is_done:
            job.merge_key = None if job.request else job.merge_key
            job.taken_ns = job.decoded_ns = 0
            job.close()

    def _decode(self, job: InferenceJob) -> None:
        job.request = job.codec.decode(job.servables[0].registration)
        budget = self._executor.cancellable_budget(job.cancellation)
        job.computation = self._executor.start(job.servables, job.request, budget)
        job.decoded_ns = job.decoded_ns or perf_counter_ns()
        if job.computation and not job.computation.workload.is_done:
            job.merge_key, job.is_resumed = job.computation.workload.merge_key, True
            if job.request.parameters:  # It may wait later, though it has not had to so far.
                job.urgency = Urgency.of(job.request.parameters)
                job.priority = job.urgency.rank

    def _begin(self, job: InferenceJob) -> object:
        """Decode a job's request. If it needs no shared run, compute it and return its answer."""
        self._decode(job)
        if job.computation:
            return self._conclude(job)
        assert job.request
        if job.waits_for_followers:
            self.queue.end_gathering(job)
        budget, started = self._executor.cancellable_budget(job.cancellation), perf_counter_ns()
        try:
            response = self._executor.run(job.servables[0], job.request, budget)
        finally:
            job.add_compute(perf_counter_ns() - started)
        job.executions = 1
        return self._answer(job, response)

    def _conclude(self, job: InferenceJob) -> object:
        """Return a job's answer if its computation is done, or else ready it for its next turn."""
        assert job.computation
        if job.computation.workload.is_done:
            return self._answer(job, job.computation.respond())
        job.merge_key = job.computation.workload.merge_key
        return UNFINISHED

    def _answer(self, job: InferenceJob, response: InferenceResponse) -> object:
        """Encode the answer and record the times, unless some of the job's models are left."""
        servables, request, context = job.servables, job.request, job.context
        assert request
        computed, answer = perf_counter_ns(), UNFINISHED
        job.meter.note(len(job.results), [each.name for each in servables], response.tokens)
        job.results += response.results
        if not request.call or len(job.results) == len(job.models) or response.outputs:
            answer = job.codec.encode(response._replace(results=job.results))
        ended = perf_counter_ns()
        if job.codec.is_light and not request.call and not queue_delay_ns(servables[0]):
            self._quick_runs.record(servables[0], request, ended - job.loaded_ns, was_on_loop=False)
        context.phases = (
            ("queue", job.queued_ns, job.taken_ns),
            ("load", job.taken_ns, job.loaded_ns),
            ("compute", job.decoded_ns, computed),
        )
        spent = job.decoded_ns - job.taken_ns, job.compute_ns, ended - computed
        phases = Phases(job.taken_ns - job.queued_ns, *(ns // len(servables) for ns in spent))
        rows, total_ns = _batch_size(response.registration, request), ended - context.arrived_ns
        for servable in servables:
            model = servable.name, servable.version
            self._metrics.record_success(model, rows, phases, total_ns, job.executions)
        if answer is UNFINISHED:
            job.merge_key, job.compute_ns, job.executions = None, 0, 0
            job.close()
        return answer

    def _counting_failure(self, step: Step, job: InferenceJob) -> object:
        """Take a step of a job, and count a failure against the model that it names, or all."""
        try:
            return step(job)
        except Cancelled:
            raise  # A client that has left is no failure of the model.
        except Exception as error:
            elapsed = perf_counter_ns() - job.context.arrived_ns
            named = [s for s in job.servables if str(error).startswith(title(s.registration))]
            for servable in named[:1] or job.servables:
                self._metrics.record_failure((servable.name, servable.version), elapsed)
            raise


def _checked_request(names: Sequence[str]) -> RequestContext:
    """Return the current request, after checking that these names exist for its principal."""
    context = current_request.get() or RequestContext()
    for name in names:
        check_name(name)
        context.principal.check_sees(name)
    return context


def _batch_size(registration: Registration, request: InferenceRequest) -> int:
    """Return how many inferences a request counts as in the statistics."""
    if request.call:
        return len(request.call.inputs)
    first = next(iter(request.inputs.values()), None)
    if first is None or not first.ndim or not is_batched(registration):
        return 1
    return len(first)
