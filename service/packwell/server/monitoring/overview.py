"""Sums up a server for the console, in an answer whose size does not grow with its models."""

from collections.abc import Collection

from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

from packwell import __version__
from packwell.errors import Error
from packwell.operators import target_name
from packwell.server.access import AccessPolicy, Role
from packwell.server.context import ANONYMOUS, RequestContext
from packwell.server.monitoring.recorder import BUCKET_SECONDS, MetricsRecorder, Report, Series
from packwell.store import Store


class Traffic(TypedDict):
    """Counts since the server started. `runs` includes `failures`, and the times do not."""

    runs: int
    failures: int
    queue_seconds: float
    latency_buckets: list[int]


class Access(TypedDict):
    """The kind of the request's token. `refusal` says why no token allows changes, if none does."""

    token: str | None
    needs_admin_token: bool
    refusal: str | None


class Memory(TypedDict):
    budget: int | None
    loaded_bytes: int | None
    loaded_models: int | None
    loads: int
    evictions: int


class Totals(TypedDict):
    version: str
    target: str
    access: Access
    memory: Memory
    running: int
    waiting: int
    traffic: Traffic
    latency_bounds: list[float]


def totals(report: Report, metrics: MetricsRecorder, store: Store, access: Access) -> Totals:
    """Return the memory, the queue and the traffic of all workers together."""
    memory = store.budget.stats() if store.budget else None
    return {
        "version": __version__,
        "target": target_name(),
        "access": access,
        "memory": {
            "budget": memory.limit if memory else None,
            "loaded_bytes": memory.held if memory else None,
            "loaded_models": memory.models if memory else None,
            "loads": report.count("loads"),
            "evictions": report.count("evictions") + (memory.evictions if memory else 0),
        },
        "running": sum(metrics.running),
        "waiting": sum(metrics.waiting),
        "traffic": traffic([Series(), *report.models.values()]),
        "latency_bounds": list(BUCKET_SECONDS),
    }


def traffic(all_series: Collection[Series]) -> Traffic:
    """Add up the counts of one or more series."""
    return {
        "runs": sum(series.count + series.failures for series in all_series),
        "failures": sum(series.failures for series in all_series),
        "queue_seconds": sum(series.phases.queue for series in all_series) / 1e9,
        "latency_buckets": list(
            map(sum, zip(*(series.buckets for series in all_series), strict=True))
        ),
    }


def describe_access(policy: AccessPolicy, request: RequestContext) -> Access:
    """Return what the console must know before it offers a change to this request's sender."""
    principal = request.principal
    token = None if principal is ANONYMOUS else principal.name.removeprefix(".")
    refusal = None
    try:
        policy.check_changeable()
        if not policy.has_admin_token:
            policy.authorize(Role.CHANGE, request.headers, request.peer, principal, False)
    except Error as error:
        refusal = str(error)
    needs_admin_token = policy.has_admin_token and token != "admin"
    return {"token": token, "needs_admin_token": needs_admin_token, "refusal": refusal}
