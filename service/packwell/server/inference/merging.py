"""Fills a run with the requests that wait for the same weights, and computes it.

The thread that starts a job leads a run. It prepares each follower itself, so a request that
finds a thread free waits for nothing, and none is handed from thread to thread.
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter_ns
from typing import NamedTuple

from packwell.server.context import RunSize
from packwell.server.inference.computation import Share, Workload
from packwell.server.inference.execution import Executor, merge_key
from packwell.server.inference.jobs import InferenceJob, RunCancellation
from packwell.server.monitoring.recorder import MetricsRecorder
from packwell.server.queues.work_queue import UNFINISHED, Job, WorkQueue
from packwell.store import Servable

# The leader waits while a follower is prepared, so that must be cheap, or no dearer than its own.
_CHEAP_BYTES = 1 << 16
_MOST_TIMES_LARGER = 8
_EFFICIENT_TOKENS = 112  # A larger run costs no less for each token.

Step = Callable[[InferenceJob], object]
"""Does a part of a job, and returns its answer or `UNFINISHED`."""


class Steps(NamedTuple):
    """What is done for a job before a run and after it, and with a failure in between."""

    prepare_follower: Callable[[InferenceJob, InferenceJob], None]
    """Takes a leader and a job. It gives the job a computation, if that could share the run."""
    conclude: Step
    counting_failure: Callable[[Step, InferenceJob], object]


def queue_delay_ns(servable: Servable) -> int:
    """Return for how long a model's request waits for its run to fill."""
    config = servable.registration.config
    return 1000 * (config.max_queue_delay or 0) if config else 0


class MergedRun:
    """One run: the shares of its leader and of that job's followers."""

    def __init__(
        self,
        leader: InferenceJob,
        queue: WorkQueue[Job],
        executor: Executor,
        metrics: MetricsRecorder,
        steps: Steps,
    ) -> None:
        assert leader.computation
        self._leader, self._queue, self._executor = leader, queue, executor
        self._metrics, self._steps = metrics, steps
        self._workload, self._counts_tokens = (
            leader.computation.workload,
            leader.computation.counts_tokens,
        )
        self._room, self._rows = self._workload.capacity, 0
        self._shares: dict[InferenceJob, Share] = {}
        self._passed_over: set[Job] = set()
        self._until_ns = 0  # No member waits longer for the run to fill than its model asks.

    def perform(self) -> None:
        """Gather, compute and conclude. Each job then has its outcome, or needs another turn."""
        leader = self._leader
        leader.merge_key = self._workload.merge_key
        self._until_ns = _last_moment(leader)
        leader.waits_for_followers = self._until_ns > perf_counter_ns()
        if leader.waits_for_followers and not self._queue.begin_gathering(leader):
            return  # It will follow the job that is gathering already.
        self._attempt(self._join, leader)
        if leader in self._shares:
            self._gather()
            self._queue.end_gathering(leader)
            self._compute()
        for job in self._shares:
            if not job.has_ended:
                self._attempt(self._steps.conclude, job)

    def _attempt(self, step: Step, job: InferenceJob) -> None:
        job.attempt(partial(self._steps.counting_failure, step))

    def _join(self, job: InferenceJob) -> object:
        """Take as much of a job into the run as fits."""
        job.cancellation.check()
        if (workload := _workload_of(job)) and workload.merge_key == self._leader.merge_key:
            first = self._shares.get(self._leader)
            if share := workload.take(self._room, first):
                self._shares[job], job.size_in_run = share, share.size
                self._room -= share.size
                self._rows += share.rows
                self._until_ns = min(self._until_ns, _last_moment(job))
                if not workload.is_done or self._rows >= _batch_size(self._leader):
                    self._until_ns = 0  # It is full.
        return UNFINISHED

    def _gather(self) -> None:
        """Take followers in the queue's order, until the run is full or none is left."""
        leader, queue = self._leader, self._queue

        def prepare(job: InferenceJob) -> object:
            self._steps.prepare_follower(leader, job)
            return self._join(job)

        while self._room > 0 and not self._has_its_part():
            if not (job := queue.take_follower(leader, self._is_wanted, self._until_ns)):
                return
            assert isinstance(job, InferenceJob)
            self._attempt(prepare, job)
            if job not in self._shares:
                self._passed_over.add(job)
                queue.release_follower(leader, job)
                if job.is_resumed and self._room < self._workload.capacity // 4:
                    return  # It is full enough.

    def _has_its_part(self) -> bool:
        """Return whether the other threads need the jobs that are left, to fill their next runs."""
        tokens = self._workload.capacity - self._room if self._counts_tokens else 0
        if tokens < _EFFICIENT_TOKENS or self._until_ns > perf_counter_ns():
            return False
        if self._queue.is_ahead(self._leader):  # A longer run would only keep another key waiting.
            return True
        return self._queue.waiting <= len(self._shares) * (self._executor.pool.threads - 1)

    def _is_wanted(self, job: Job) -> bool:
        is_cheap = job.nbytes <= max(_CHEAP_BYTES, _MOST_TIMES_LARGER * self._leader.nbytes)
        return (is_cheap or job.is_resumed) and job not in self._passed_over

    def _compute(self) -> None:
        """Run all shares as one. If that fails, run each alone, to find whose fault it is."""
        jobs, started = list(self._shares), perf_counter_ns()
        is_merged = len(jobs) > 1 and self._ran_together(jobs)
        if not is_merged:
            for job in jobs:
                self._attempt(self._run_alone, job)
        self._record(jobs, perf_counter_ns() - started, 1 if is_merged else len(jobs))

    def _ran_together(self, jobs: list[InferenceJob]) -> bool:
        cancellation = RunCancellation([job.cancellation for job in jobs])
        for job in jobs:
            job.run_cancellation = cancellation
        cancellation.review()
        budget = self._executor.cancellable_budget(cancellation)
        try:
            self._workload.run(list(self._shares.values()), budget)
        except Exception:  # Whatever it is, the run of the job that it is due to will raise it.
            return False
        return True

    def _run_alone(self, job: InferenceJob) -> object:
        budget = self._executor.cancellable_budget(job.cancellation)
        self._workload.run([self._shares[job]], budget)
        return UNFINISHED

    def _record(self, jobs: list[InferenceJob], elapsed_ns: int, runs: int) -> None:
        """Count what so many `runs` have computed, and give each job its share of the time."""
        size = self._workload.capacity - self._room
        tenants = {each.registration.serial for job in jobs for each in job.servables}
        run = RunSize(size if self._counts_tokens else 0, len(tenants), len(jobs))
        self._metrics.record_run(run, saved=sum(len(job.servables) for job in jobs) - runs)
        for job in jobs:
            job.add_compute(elapsed_ns * job.size_in_run // size)
            job.context.run, job.has_run, job.waits_for_followers = run, True, False
            if (serial := job.servables[0].registration.serial) in tenants:
                tenants.remove(serial)
                job.executions += 1


def _last_moment(job: InferenceJob) -> int:
    """Return the time until which a job waits for others to join its run."""
    servable = job.servables[0]
    if job.has_run or job.models[1:] or not (delay_ns := queue_delay_ns(servable)):
        return 0
    if job.merge_key != merge_key(servable):  # No other has the key of an export's texts.
        return 0
    return job.queued_ns + min(delay_ns, 1000 * job.urgency.timeout or delay_ns)


def _batch_size(job: InferenceJob) -> int:
    """Return the number of rows that a job's model waits for."""
    return job.servables[0].registration.signature.max_batch_size


def _workload_of(job: InferenceJob) -> Workload | None:
    return job.computation.workload if job.computation else None
