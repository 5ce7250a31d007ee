"""Runs packwell as a Ray Serve application: `serve run packwell.ray_serve:build store=DIR`."""

import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from blake3 import blake3
from fastapi import FastAPI
from pydantic import PositiveInt, TypeAdapter, ValidationError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from packwell.errors import InvalidParameter
from packwell.server import Settings, logs
from packwell.server.http.app import embedded_app
from packwell.server.settings import NEVER_EMPTY, SECRETS, TLS_FILES, variable_for
from packwell.server.worker import Worker

__all__ = ["build"]

_REFUSAL = (
    "under Ray Serve this change would reach only one node. To roll it out, put a new packed "
    "store (`packwell pack`) or model folder on every node, and deploy again with its path. "
    "With the argument `remote`, every replica takes changes"
)
_DECIDED_BY_RAY = {"host", "port", "grpc_port", "workers", "shutdown_delay", "read_only"}
_COUNTS = {"replicas": 1, "max_models": 1000}  # defaults of the arguments that are not settings
_SERVED = {"store", "models", "remote"}
_SETTINGS = {setting.name for setting in fields(Settings)} - _DECIDED_BY_RAY


def build(arguments: Mapping[str, Any]) -> Any:
    """Build the application that serves a `remote`, or each node's `store` or `models`.

    Other arguments are `replicas`, `max_models` and the fields of `Settings`, as values or text.
    """
    values = dict(arguments)
    counts = _parse(
        dict[str, PositiveInt],
        {name: values.pop(name, default) for name, default in _COUNTS.items()},
    )
    _check_arguments(values)
    settings = _parse(Settings, values)
    threads = settings.threads or 1
    from ray import serve  # It is imported here, so that the package imports without the extra.

    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="packwell",
        num_replicas=counts["replicas"],
        ray_actor_options={"num_cpus": threads},
        # Ray's defaults would admit five requests to a replica, and queue the rest without bound.
        max_ongoing_requests=threads + settings.max_queue,
        max_queued_requests=max(1, settings.max_queue),
        graceful_shutdown_timeout_s=settings.drain_timeout,
        logging_config={"enable_access_log": False},  # packwell logs each request itself.
    )
    return deployment.bind(values, counts["max_models"])


class _Replica:
    """Builds the app of one replica, on the node where Ray has placed it."""

    def __init__(self, arguments: Mapping[str, Any], max_models: int) -> None:
        self._arguments = arguments
        self._max_models = max_models

    def __serve_build_asgi_app__(self) -> FastAPI:
        import ray

        context = ray.get_runtime_context()
        cpus = int(context.get_assigned_resources().get("CPU", 1))
        values = {"threads": max(1, cpus), **_environment(), **self._arguments}
        settings = _node_settings(values, Path(context.get_temp_dir(), "packwell"))
        logs.configure(settings.log_level)
        worker = Worker(settings, refusal=_refusal(settings))
        app = embedded_app(worker)
        app.add_middleware(_Multiplexing, worker=worker, max_models=self._max_models)
        return app


class _Multiplexing:
    """Tells Ray's routers which models this replica has loaded. The worker does the loading.

    Under a memory budget or with a remote they are its latest `max_models`, and otherwise all.
    """

    def __init__(self, app: ASGIApp, worker: Worker, max_models: int) -> None:
        from ray import serve

        async def loaded(name: str) -> str:
            return name

        self._app = app
        self._worker = worker
        self._requested_model = serve.get_multiplexed_model_id
        self._has_all_models = not (worker.settings.memory_budget or worker.settings.remote)
        self._report: Callable[[str], Awaitable[str]] = serve.multiplexed(
            loaded, max_num_models_per_replica=-1 if self._has_all_models else max_models
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def report_and_send(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete" and self._has_all_models:
                for entry in await self._worker.reads.call(self._worker.store.registrations):
                    await self._report(entry.name)
            elif message.get("status") == 200 and scope["method"] == "POST":
                name = scope["path_params"].get("name")
                if name == self._requested_model():
                    await self._report(name)
            await send(message)

        await self._app(scope, receive, report_and_send)


def _check_arguments(values: Mapping[str, Any]) -> None:
    """Raise if the arguments hold a token, TLS or an unknown name, or nothing to serve."""
    # Arguments show in `serve config` and in Ray's dashboard; the environment of a node does not.
    if secrets := values.keys() & SECRETS:
        name = min(secrets)
        raise InvalidParameter(
            f"{name} would be shown as an argument; set {variable_for(name)} on each node instead"
        )
    if files := values.keys() & TLS_FILES:
        raise InvalidParameter(
            f"{min(files)} is for `packwell serve`; here Ray's proxy holds the connections, "
            "so set up TLS there or in front of it"
        )
    if unknown := values.keys() - _SETTINGS:
        known = ", ".join(sorted(_COUNTS.keys() | _SETTINGS - SECRETS - TLS_FILES))
        raise InvalidParameter(f"{min(unknown)!r} is not an argument; these are: {known}")
    if not any(map(values.get, _SERVED)):
        raise InvalidParameter(
            "give store, a packed store, or models, a model folder, or remote, a bucket"
        )


def _refusal(settings: Settings) -> str | None:
    """Return why a replica makes no changes, or None if it does."""
    if not settings.remote:
        return _REFUSAL
    # Every request comes from Ray's proxy, so none can be trusted for its address.
    return None if settings.admin_token else "changes need PACKWELL_ADMIN_TOKEN on each node"


def _environment() -> dict[str, str]:
    """Return the settings that this node's PACKWELL_* variables give."""
    # What is served comes from the arguments alone, so that it is the same on every node.
    names = _SETTINGS - _SERVED
    variables = {name: os.environ.get(variable_for(name)) for name in names}
    # An empty variable is unset, but for a token or TLS: a missing one must not open the server.
    return {
        name: value
        for name, value in variables.items()
        if value is not None and (value or name in NEVER_EMPTY)
    }


def _node_settings(values: Mapping[str, Any], root: Path) -> Settings:
    """Return settings under which this node's replicas share every file that they write."""
    settings: Settings = _parse(Settings, values)
    served = settings.remote or (settings.models or settings.store).absolute()
    # A folder for each release, so that one which fails to start cannot disturb the one before.
    release_folder = root / blake3(os.fsencode(served)).hexdigest(8)
    if not (settings.models or settings.remote):
        return replace(settings, read_only=True, scratch=settings.scratch or release_folder)
    return settings if "store" in values else replace(settings, store=release_folder)


def _parse(kind: Any, values: Mapping[str, Any]) -> Any:
    """Convert values or their text to the type `kind`, or raise `InvalidParameter`."""
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"{name} is {first['input']!r}: " for name in first["loc"][:1])
        raise InvalidParameter(place + first["msg"].removeprefix("Value error, ")) from None
