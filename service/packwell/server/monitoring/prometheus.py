"""Writes the store's and the workers' counters in Prometheus's text format."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, chain
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from packwell import __version__
from packwell.errors import InvalidState, NotFound
from packwell.operators import target_name
from packwell.server.monitoring.recorder import (
    BUCKET_COUNTS,
    BUCKET_SECONDS,
    MetricsRecorder,
    Report,
    Series,
)
from packwell.server.settings import Settings
from packwell.store import Store

if TYPE_CHECKING:
    from prometheus_client import Metric

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# The type and the help of each metric, by its name after `packwell_`.
FAMILIES = {
    "cache_hits": ("counter", "Look-ups that found their weights packed."),
    "cache_misses": ("counter", "Look-ups that did not."),
    "cache_rejected": ("counter", "Look-ups refused because the cache is finalized."),
    "cache_restored": ("counter", "Entries mapped again for what was already registered."),
    "cache_rebuilt": ("counter", "Entries packed again from their source."),
    "cache_entries": ("gauge", "Entries stored."),
    "cache_bytes": ("gauge", "Bytes of packed weights stored."),
    "cache_saved_bytes": ("gauge", "Bytes that would be held again if nothing were shared."),
    "cache_saved_all_bytes": ("gauge", "The same, if every registration were loaded."),
    "cache_max_bytes": ("gauge", "The size limit, where one is set."),
    "cache_state": ("gauge", "1 for the cache's state: open, soft or hard."),
    "requests": ("counter", "HTTP requests and gRPC calls. Status 499 is one whose client left."),
    "inferences": ("counter", "Runs of a model or an operator, by outcome."),
    "inference_seconds": ("histogram", "From a request's arrival until its answer is encoded."),
    "inference_compute_seconds": ("counter", "Time in which a model or an operator computed."),
    "inference_queue_seconds": ("counter", "Time in which its runs waited for a thread."),
    "queue_seconds": ("histogram", "How long a run waited for a thread."),
    "compute_seconds": ("histogram", "How long a run computed, with its setup."),
    "run_tokens": ("histogram", "The tokens in a run of texts or pictures."),
    "run_tenants": ("histogram", "The models in a run that requests could share."),
    "run_requests": ("histogram", "The requests in such a run."),
    "runs_saved": ("counter", "Further runs that each request and model would have taken alone."),
    "queue_depth": ("gauge", "Inference requests waiting for a thread."),
    "queue_capacity": ("gauge", "Inference requests that may wait."),
    "queue_bytes": ("gauge", "Bytes held for clients: bodies, what is parsed, and answers."),
    "running": ("gauge", "Inference requests on a thread."),
    "pack_seconds": ("counter", "Time spent packing weights."),
    "compile_seconds": ("counter", "Time spent compiling kernels."),
    "planned_runs": ("counter", "Runs and setups that had to plan in Python."),
    "model_loads": ("counter", "Models and operators that a worker has loaded from the store."),
    "model_evictions": ("counter", "Those that were unloaded to make room."),
    "model_load_wait_seconds": ("histogram", "How long a run waited for room and for its load."),
    "memory_budget_bytes": ("gauge", "The memory budget, where one is set."),
    "loaded_bytes": ("gauge", "Under a budget, what loaded models hold."),
    "loaded_models": ("gauge", "Under a budget, the models and operators that are loaded."),
    "registered": ("gauge", "Operators and model versions, by state."),
    "remote_reachable": ("gauge", "With a remote, 1 if the bucket answered its last request."),
    "remote_behind_seconds": ("gauge", "The time since this host last had all of its changes."),
    "remote_position": ("gauge", "The number of the last change that this host has read."),
    "store_bytes": ("gauge", "With a remote, an estimate of the size of this host's store."),
    "build_info": ("gauge", "1, with the release and the CPU target."),
}

Sample = tuple[str, Mapping[str, str], float | Series]


def exposition(store: Store, report: Report, metrics: MetricsRecorder, settings: Settings) -> bytes:
    """Return the body of an answer to `GET /metrics`. It blocks while it reads the store."""
    from prometheus_client import Metric, generate_latest  # It would slow each start by a tenth.

    families = {
        name: Metric(f"packwell_{name}", text, kind) for name, (kind, text) in FAMILIES.items()
    }
    for name, labels, value in chain(
        _cache_samples(store),
        _request_samples(report),
        _memory_samples(store, report),
        _remote_samples(store),
        _server_samples(store, metrics, settings),
    ):
        _add_sample(families[name], dict(labels), value)
    collector: Any = SimpleNamespace(collect=families.values)
    return generate_latest(collector)


def _add_sample(family: "Metric", labels: dict[str, str], value: float | Series) -> None:
    """Add one sample to a metric, or for a `Series` all the samples of its histogram."""
    if not isinstance(value, Series):
        name = f"{family.name}_total" if family.type == "counter" else family.name
        family.add_sample(name, labels, value)
        return
    bounds, unit = (BUCKET_SECONDS, 1e9) if family.name.endswith("_seconds") else (BUCKET_COUNTS, 1)
    for bound, count in zip(
        [*map(str, map(float, bounds)), "+Inf"], accumulate(value.buckets), strict=True
    ):
        family.add_sample(f"{family.name}_bucket", labels | {"le": bound}, count)
    family.add_sample(f"{family.name}_count", labels, value.count)
    family.add_sample(f"{family.name}_sum", labels, value.ns / unit)


def _cache_samples(store: Store) -> Iterator[Sample]:
    """Yield the counters and the state of each cache."""
    for name in store.caches.names():
        try:
            stats = store.caches.stats(name)
        except (NotFound, InvalidState):  # Deleted meanwhile, or damaged: the others still count.
            continue
        labels = {"cache": name}
        for counter in ("hits", "misses", "rejected", "restored", "entries", "bytes"):
            yield f"cache_{counter}", labels, getattr(stats, counter)
        yield "cache_saved_bytes", labels, stats.bytes_saved
        yield "cache_saved_all_bytes", labels, stats.bytes_saved_total
        for reason, count in stats.rebuilt.items():
            yield "cache_rebuilt", labels | {"reason": reason}, count
        for state in ("open", "soft", "hard"):
            yield "cache_state", labels | {"state": state}, state == stats.state
        if stats.max_bytes is not None:
            yield "cache_max_bytes", labels, stats.max_bytes


def _request_samples(report: Report) -> Iterator[Sample]:
    """Yield the counts and times of requests, inferences, packing and compiling."""
    for (method, route, status), series in report.requests.items():
        yield "requests", {"method": method, "route": route, "status": status}, series.count
    for (name, version), series in report.models.items():
        labels = {"model": name, "version": str(version or "")}
        yield "inferences", labels | {"outcome": "success"}, series.count
        yield "inferences", labels | {"outcome": "failure"}, series.failures
        yield "inference_seconds", labels, series
        yield "inference_compute_seconds", labels, series.phases.compute_infer / 1e9
        yield "inference_queue_seconds", labels, series.phases.queue / 1e9
    for name in ("queue", "compute", "model_load_wait"):
        yield f"{name}_seconds", {}, report.totals[name]
    for name in ("run_tokens", "run_tenants", "run_requests"):
        yield name, {}, report.totals[name]
    for name in ("pack", "compile"):
        yield f"{name}_seconds", {}, report.totals[name].ns / 1e9
    yield "runs_saved", {}, report.runs_saved
    yield "planned_runs", {}, report.count("planned")
    yield "model_loads", {}, report.count("loads")


def _memory_samples(store: Store, report: Report) -> Iterator[Sample]:
    stats = store.budget.stats() if store.budget else None
    yield "model_evictions", {}, report.count("evictions") + (stats.evictions if stats else 0)
    if stats:
        yield "memory_budget_bytes", {}, stats.limit
        yield "loaded_bytes", {}, stats.held
        yield "loaded_models", {}, stats.models


def _remote_samples(store: Store) -> Iterator[Sample]:
    if store.replica:
        status = store.replica.status()
        yield "remote_reachable", {}, status["reachable"]
        yield "remote_behind_seconds", {}, status["behind_seconds"]
        yield "remote_position", {}, status["position"]
        yield "store_bytes", {}, status["store_bytes"]


def _server_samples(store: Store, metrics: MetricsRecorder, settings: Settings) -> Iterator[Sample]:
    yield "queue_depth", {}, sum(metrics.waiting)
    yield "queue_capacity", {}, settings.max_queue * settings.workers
    yield "queue_bytes", {}, sum(metrics.held_bytes)
    yield "running", {}, sum(metrics.running)
    states = store.states()
    for kind in ("operator", "model"):
        for state in ("ready", "unloaded", "failed"):
            yield "registered", {"kind": kind, "state": state}, states[kind, state]
    yield "build_info", {"version": __version__, "target": target_name()}, 1
