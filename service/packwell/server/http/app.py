"""The ASGI app: the routes, the console and the middleware, over one `InferenceService`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Match
from starlette.types import ASGIApp, Lifespan, Receive, Scope, Send

from packwell.errors import InvalidParameter, NotFound
from packwell.server import console
from packwell.server.access import Role
from packwell.server.http import openapi
from packwell.server.http.middleware import RequestMiddleware
from packwell.server.http.response import HttpResponse
from packwell.server.http.routes import SECTIONS
from packwell.server.inference.service import InferenceService
from packwell.server.settings import Settings
from packwell.wire.documents import brief

# Paths are tried in turn, so those for inference go first.
_ROUTES = sorted((r for section in SECTIONS for r in section), key=lambda r: r.role is not Role.RUN)
_RAW_RUNS = [route for route in _ROUTES if route.role is Role.RUN and route.is_raw]
# The service makes its own spans, for both transports.
_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)


def create_app(settings: Settings, *, refuse_changes: str | None = None) -> FastAPI:
    """Make one worker, for any ASGI server to run on any thread. Its lifespan opens the store.

    It installs no signal handler and sets up no logging. With `refuse_changes`, every change is
    answered with 409 and that message.
    """
    return embedded_app(InferenceService(settings, refusal=refuse_changes))


def embedded_app(service: InferenceService) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await asyncio.to_thread(service.open)
        try:
            # Hosts such as Ray Serve take a started app for a ready one.
            await asyncio.to_thread(service.wait_until_ready)
            yield
        finally:
            service.close()

    app = _app(lifespan)
    app.add_middleware(RequestMiddleware, service=service)
    return app


def standalone_app(service: InferenceService) -> ASGIApp:
    """For `launch`. Inference skips FastAPI's layers, which take a sixth of a small request."""
    app = _app(None)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        for each in _RAW_RUNS if scope["method"] == "POST" else ():
            if match := each.path_regex.match(scope["path"]):
                scope["path_params"] = match.groupdict()
                return await each.build().app(scope, receive, send)
        return await app(scope, receive, send)

    return RequestMiddleware(route, service, sends_views=True)


def _app(lifespan: Lifespan[FastAPI] | None) -> FastAPI:
    app = _App(
        title="packwell",
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry=_NO_TELEMETRY,
    )
    app.router.routes[:0] = _ROUTES
    app.router.routes += console.routes()
    app.add_exception_handler(HTTPException, _unrouted)  # type: ignore[arg-type]
    return app


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return _document()


_document = cache(openapi.document)


async def _unrouted(request: Request, refusal: HTTPException) -> HttpResponse:
    path = request.scope["path"]
    if refusal.status_code == 404:
        return HttpResponse.of_error(
            NotFound(f"there is no route {path[:200]!r}; /docs lists them")
        )
    message = f"{brief(request.method)} on {path[:200]!r}: {refusal.detail}"
    response = HttpResponse.of_error(InvalidParameter(message), refusal.status_code)
    # Starlette names only the methods of the first route with this path.
    alike = (route for route in _ROUTES if route.matches(request.scope)[0] is not Match.NONE)
    methods = {method for route in alike for method in route.methods or ()} or {"GET", "HEAD"}
    response.headers["allow"] = ", ".join(sorted(methods))
    return response
