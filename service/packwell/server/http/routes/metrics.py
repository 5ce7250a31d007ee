"""/metrics, for Prometheus."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING

from packwell import __version__
from packwell.operators import target_name
from packwell.server.access import Role
from packwell.server.http.request import Call
from packwell.server.http.response import Answer
from packwell.server.http.routing import Routes
from packwell.server.inference_service import Service
from packwell.server.metrics.recorder import BUCKET_SECONDS, Series

if TYPE_CHECKING:
    from prometheus_client import Metric

routes = Routes("Monitoring")

_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BOUNDS = (*map(str, BUCKET_SECONDS), "+Inf")

# Name after `packwell_`: type and help. A counter's samples gain `_total`.
FAMILIES = {
    "cache_hits": ("counter", "Look-ups that found their weights packed."),
    "cache_misses": ("counter", "Look-ups that did not."),
    "cache_rejected": ("counter", "Look-ups refused because the cache is finalized."),
    "cache_restored": ("counter", "Entries mapped again for what was already registered."),
    "cache_rebuilt": ("counter", "Entries packed again from their source."),
    "cache_entries": ("gauge", "Entries stored."),
    "cache_bytes": ("gauge", "Bytes of packed weights stored."),
    "cache_saved_bytes": ("gauge", "Bytes that would be held again if nothing were shared."),
    "cache_max_bytes": ("gauge", "The size limit, where one is set."),
    "cache_state": ("gauge", "1 for the cache's state: open, soft or hard."),
    "requests": ("counter", "HTTP requests. Status 499 is one whose client left."),
    "inferences": ("counter", "Runs of a model or an operator, by outcome."),
    "inference_seconds": ("histogram", "From a request's arrival until its answer is encoded."),
    "inference_compute_seconds": ("counter", "Time in which a model or an operator computed."),
    "queue_seconds": ("histogram", "How long a run waited for a thread."),
    "compute_seconds": ("histogram", "How long a run computed, with its setup."),
    "queue_depth": ("gauge", "Inference requests waiting for a thread."),
    "queue_capacity": ("gauge", "Inference requests that may wait."),
    "running": ("gauge", "Inference requests on a thread."),
    "pack_seconds": ("counter", "Time spent packing weights."),
    "compile_seconds": ("counter", "Time spent compiling kernels."),
    "registered": ("gauge", "Operators and model versions, by state."),
    "build_info": ("gauge", "1, with the release and the CPU target."),
}

Sample = tuple[str, Mapping[str, str], float | Series]


@routes.add("GET /metrics", Role.READ, answer=_MEDIA_TYPE)
def metrics(call: Call) -> Answer:
    """The counters of all workers, in Prometheus's text format."""
    from prometheus_client import generate_latest  # Not at start, which it would slow by a tenth.

    return Answer([generate_latest(_Collector(call.service))], {"content-type": _MEDIA_TYPE})


class _Collector:
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client import Metric

        families = {n: Metric(f"packwell_{n}", text, kind) for n, (kind, text) in FAMILIES.items()}
        for source in (_cache_samples, _request_samples, _server_samples):
            for name, labels, value in source(self._service):
                _add(families[name], dict(labels), value)
        yield from families.values()


def _add(family: "Metric", labels: dict[str, str], value: float | Series) -> None:
    if not isinstance(value, Series):
        family.add_sample(family.name + "_total" * (family.type == "counter"), labels, value)
        return
    for bound, count in zip(_BOUNDS, accumulate(value.buckets), strict=True):
        family.add_sample(f"{family.name}_bucket", labels | {"le": bound}, count)
    family.add_sample(f"{family.name}_count", labels, value.count)
    family.add_sample(f"{family.name}_sum", labels, value.ns / 1e9)


def _cache_samples(service: Service) -> Iterator[Sample]:
    for name, stats in service.store.caches.all_stats().items():
        labels = {"cache": name}
        for counter in ("hits", "misses", "rejected", "restored", "entries", "bytes"):
            yield f"cache_{counter}", labels, getattr(stats, counter)
        yield "cache_saved_bytes", labels, stats.bytes_saved
        for reason, count in stats.rebuilt.items():
            yield "cache_rebuilt", labels | {"reason": reason}, count
        for state in ("open", "soft", "hard"):
            yield "cache_state", labels | {"state": state}, state == stats.state
        if stats.max_bytes is not None:
            yield "cache_max_bytes", labels, stats.max_bytes


def _request_samples(service: Service) -> Iterator[Sample]:
    report = service.report()
    for (method, route, status), series in report.requests.items():
        yield "requests", {"method": method, "route": route, "status": status}, series.count
    for (name, version), series in report.served.items():
        labels = {"model": name, "version": str(version)}
        yield "inferences", labels | {"outcome": "success"}, series.count
        yield "inferences", labels | {"outcome": "failure"}, series.failures
        yield "inference_seconds", labels, series
        yield "inference_compute_seconds", labels, series.phases.compute_infer / 1e9
    for name in ("queue", "compute"):
        yield f"{name}_seconds", {}, report.totals[name]
    for name in ("pack", "compile"):
        yield f"{name}_seconds", {}, report.totals[name].ns / 1e9


def _server_samples(service: Service) -> Iterator[Sample]:
    yield "queue_depth", {}, sum(service.metrics.waiting)
    yield "queue_capacity", {}, service.settings.max_queue * service.settings.workers
    yield "running", {}, sum(service.metrics.running)
    states = [
        (record.kind, "ready" if record.ready else "failed" if record.loaded else "unloaded")
        for record in service.store.registrations()
    ]
    for kind in ("operator", "model"):
        for state in ("ready", "unloaded", "failed"):
            yield "registered", {"kind": kind, "state": state}, states.count((kind, state))
    yield "build_info", {"version": __version__, "target": target_name()}, 1
