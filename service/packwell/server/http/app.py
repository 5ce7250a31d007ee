"""Builds the ASGI app over one `Worker`, from the routes, the console and the middleware."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from itertools import chain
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
from packwell.server.settings import Settings
from packwell.server.worker import Worker
from packwell.wire.documents import brief

# Paths are tried in turn, so those for inference go first.
_ROUTES = sorted(chain.from_iterable(SECTIONS), key=lambda route: route.role is not Role.RUN)
_RAW_RUNS = [route for route in _ROUTES if route.role is Role.RUN and route.is_raw]
# The worker makes its own spans, for both transports.
_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
_document = cache(openapi.document)


def create_app(settings: Settings, *, refuse_changes: str | None = None) -> FastAPI:
    """Make one worker, for any ASGI server to run on any thread. Its lifespan opens the store.

    It installs no signal handler and sets up no logging. With `refuse_changes`, every change is
    answered with 409 and that message.
    """
    return embedded_app(Worker(settings, refusal=refuse_changes))


def embedded_app(worker: Worker) -> FastAPI:
    """Return an app for another program's ASGI server. Its lifespan opens and closes `worker`."""
    if worker.settings.tls_cert:
        raise InvalidParameter(
            "tls_cert and tls_key are for `packwell serve`; "
            "give the certificate to the server that runs this app"
        )

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await asyncio.to_thread(worker.open)
        try:
            # Hosts such as Ray Serve take a started app for a ready one.
            await asyncio.to_thread(worker.startup.wait_until_ready)
            yield
        finally:
            worker.close()

    app = _fastapi_app(lifespan)
    app.add_middleware(RequestMiddleware, worker=worker)
    return app


def standalone_app(worker: Worker) -> ASGIApp:
    """Return the app for our own server, which opens and closes `worker` itself.

    Inference skips FastAPI's layers, which would take a sixth of a small request's time.
    """
    app = _fastapi_app(None)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST":
            for route in _RAW_RUNS:
                if match := route.path_regex.match(scope["path"]):
                    scope["path_params"] = match.groupdict()
                    return await route.build().serve(scope, receive, send)
        return await app(scope, receive, send)

    return RequestMiddleware(dispatch, worker, sends_views=True)


def _fastapi_app(lifespan: Lifespan[FastAPI] | None) -> FastAPI:
    """Return FastAPI's app with our routes, errors and OpenAPI document, but no middleware."""
    app = FastAPI(
        title="packwell",
        routes=[*_ROUTES, *console.routes()],
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry=_NO_TELEMETRY,
    )
    app.openapi = _document  # type: ignore[method-assign]
    app.add_exception_handler(HTTPException, _answer_unrouted)  # type: ignore[arg-type]
    return app


async def _answer_unrouted(request: Request, refusal: HTTPException) -> HttpResponse:
    """Answer a path or a method that no route has, with an error of the usual shape."""
    path = request.scope["path"]
    if refusal.status_code == 404:
        return HttpResponse.of_error(
            NotFound(f"there is no route {path[:200]!r}; /docs lists them")
        )
    message = f"{brief(request.method)} on {path[:200]!r}: {refusal.detail}"
    response = HttpResponse.of_error(InvalidParameter(message), refusal.status_code)
    # Starlette names only the methods of the first route with this path.
    same_path = (route for route in _ROUTES if route.matches(request.scope)[0] is not Match.NONE)
    methods = {method for route in same_path for method in route.methods or ()} or {"GET", "HEAD"}
    response.headers["allow"] = ", ".join(sorted(methods))
    return response
