"""Sums up a server for the console, in an answer whose size does not grow with its models."""

from collections import Counter
from collections.abc import Collection

from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

from packwell import __version__
from packwell.errors import Error
from packwell.operators import target_name
from packwell.server.access import AccessPolicy, Role
from packwell.server.access.keys import DescribedKey, describe
from packwell.server.context import ANONYMOUS, CLIENT_LEFT, RequestContext
from packwell.server.monitoring.recorder import BUCKET_SECONDS, MetricsRecorder, Report, Series
from packwell.store import Key, RemoteStatus, Store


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


class KeyAccess(Access):
    key: DescribedKey


class KeyOverview(TypedDict):
    """All that a tenant's key is told of the server."""

    version: str
    access: KeyAccess


class Merging(TypedDict):
    """The runs that requests could share, the sums of what they held, and the runs saved."""

    runs: int
    requests: int
    tenants: int
    runs_saved: int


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
    refusals: dict[str, int]
    """By status, the POST requests that got an error, whether or not they reached a model."""
    merging: Merging
    remote: RemoteStatus | None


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
        "refusals": _refusals(report),
        "merging": _merging(report),
        "remote": store.replica.status() if store.replica else None,
    }


def for_key(key: Key, policy: AccessPolicy) -> KeyOverview:
    """Return a key's own rights, and why it can change nothing, if that is so."""
    refusal = None
    try:
        key.check_may_push()
        policy.check_changeable()
    except Error as error:
        refusal = str(error)
    access: Access = {"token": "key", "needs_admin_token": False, "refusal": refusal}
    return {"version": __version__, "access": {**access, "key": describe(key)}}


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


def _refusals(report: Report) -> dict[str, int]:
    counts = Counter[str]()
    for (method, _, status), series in report.requests.items():
        if method == "POST" and int(status) >= 400 and int(status) != CLIENT_LEFT:
            counts[status] += series.count
    return dict(counts)


def _merging(report: Report) -> Merging:
    requests, tenants = report.totals["run_requests"], report.totals["run_tenants"]
    return {
        "runs": requests.count,
        "requests": requests.ns,
        "tenants": tenants.ns,
        "runs_saved": report.runs_saved,
    }
