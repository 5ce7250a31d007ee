"""The ASGI app."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import starlette.routing
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request

from packwell.errors import InvalidParameter, NotFound
from packwell.server import console
from packwell.server.access import Role
from packwell.server.http import openapi
from packwell.server.http.middleware import RequestMiddleware
from packwell.server.http.response import Answer
from packwell.server.http.routes import SECTIONS
from packwell.server.http.routing import Endpoint, Route
from packwell.server.inference_service import Service
from packwell.server.metrics.recorder import MetricsRecorder
from packwell.server.settings import Settings
from packwell.wire.documents import brief


def create_app(settings: Settings, *, refuse_changes: str | None = None) -> FastAPI:
    """One worker, for any ASGI server to run on any thread. Its lifespan opens the store.

    It installs no signal handler and sets up no logging. With `refuse_changes`, every change is
    answered with 409 and that message.
    """
    service = Service(settings, MetricsRecorder(), refusal=refuse_changes)
    return app_for(service, wait_until_ready=True)


def app_for(service: Service, *, wait_until_ready: bool = False) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        if wait_until_ready:  # Hosts such as Ray Serve take a started app for a ready one.
            await asyncio.to_thread(service.open)
            await asyncio.to_thread(service.wait_until_ready)
        try:
            yield
        finally:
            service.close()

    app = _App(title="packwell", lifespan=lifespan, redoc_url=None, redirect_slashes=False)
    app.router.routes[:0] = _endpoints(service)
    app.router.routes += console.routes()
    app.add_middleware(RequestMiddleware, metrics=service.metrics)
    app.add_exception_handler(HTTPException, _unrouted)  # type: ignore[arg-type]
    return app


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return _document()


_document = cache(openapi.document)


def _endpoints(service: Service) -> list[starlette.routing.Route]:
    paths: dict[str, dict[str, Route]] = {}
    # Paths are tried in turn, so those for inference go first.
    routes = [route for section in SECTIONS for route in section]
    for route in sorted(routes, key=lambda route: route.role is not Role.RUN):
        paths.setdefault(route.path, {})[route.method] = route
    return [
        starlette.routing.Route(path, Endpoint(service, methods), methods=list(methods))
        for path, methods in paths.items()
    ]


async def _unrouted(request: Request, refusal: HTTPException) -> Answer:
    path = request.scope["path"]
    if refusal.status_code == 404:
        return Answer.of_error(NotFound(f"there is no route {path[:200]!r}; /docs lists them"))
    message = f"{brief(request.method)} on {path[:200]!r}: {refusal.detail}"
    answer = Answer.of_error(InvalidParameter(message), refusal.status_code)
    answer.headers.update(refusal.headers or {})
    return answer
