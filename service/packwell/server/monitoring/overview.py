"""A server's totals, in a size that does not grow with its models."""

from collections.abc import Collection

from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

from packwell import __version__
from packwell.errors import Error
from packwell.operators import target_name
from packwell.server import access
from packwell.server.access import Role
from packwell.server.context import RequestContext
from packwell.server.inference.service import InferenceService
from packwell.server.monitoring.recorder import BUCKET_SECONDS, Series


class Traffic(TypedDict):
    """Since the server started. `runs` includes `failures`, and the times are of the others."""

    runs: int
    failures: int
    queue_seconds: float
    latency_buckets: list[int]


class Access(TypedDict):
    """The request's token, and why no token would let it change the server, if that is so."""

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


def totals(service: InferenceService, request: RequestContext) -> Totals:
    report, budget = service.counts(), service.store.budget
    held = budget.stats() if budget else None
    return {
        "version": __version__,
        "target": target_name(),
        "access": _access(service, request),
        "memory": {
            "budget": held.limit if held else None,
            "loaded_bytes": held.held if held else None,
            "loaded_models": held.models if held else None,
            "loads": report.count("loads"),
            "evictions": report.count("evictions") + (held.evictions if held else 0),
        },
        "running": sum(service.metrics.running),
        "waiting": sum(service.metrics.waiting),
        "traffic": traffic([Series(), *report.served.values()]),
        "latency_bounds": list(BUCKET_SECONDS),
    }


def traffic(every: Collection[Series]) -> Traffic:
    return {
        "runs": sum(each.count + each.failures for each in every),
        "failures": sum(each.failures for each in every),
        "queue_seconds": sum(each.phases.queue for each in every) / 1e9,
        "latency_buckets": list(map(sum, zip(*(each.buckets for each in every), strict=True))),
    }


def _access(service: InferenceService, request: RequestContext) -> Access:
    token, refusal = access.token_kind(service.settings, request.headers), None
    has_admin_token = bool(service.settings.admin_token)
    try:
        service.check_changeable()
        if not has_admin_token:
            service.authorize(Role.CHANGE, request.headers, request.peer)
    except Error as error:
        refusal = str(error)
    needs = has_admin_token and token != "admin"
    return {"token": token, "needs_admin_token": needs, "refusal": refusal}
