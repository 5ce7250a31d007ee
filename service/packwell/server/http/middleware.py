"""The one middleware: it gives each request an id, counts it and logs it."""

import logging
import os
import re
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from packwell.errors import InvalidParameter
from packwell.server.http.response import Answer
from packwell.server.logs import event, log
from packwell.server.metrics.recorder import MetricsRecorder

CLIENT_LEFT = 499  # As nginx logs it.

_USABLE_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "DELETE"})
# Machines ask for these every few seconds.
_ROUTINE = frozenset({"/v2/health/live", "/v2/health/ready", "/metrics"})


class RequestMiddleware:
    def __init__(self, app: ASGIApp, metrics: MetricsRecorder) -> None:
        self._app = app
        self._tally = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = time.perf_counter_ns()
        headers = {name.decode("latin-1"): v.decode("latin-1") for name, v in scope["headers"]}
        given = headers.get("x-request-id", "")
        request_id = given if _USABLE_ID.fullmatch(given) else os.urandom(8).hex()
        scope["packwell"] = headers, request_id, started
        status = CLIENT_LEFT

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                # Counted before the client has its answer, so that its next scrape includes it.
                self._count(scope, status, started)
            await send(message)

        # Routing sees the decoded path, where a name with a slash would pass for another route.
        app = _refuse_slash if b"%2f" in (scope.get("raw_path") or b"").lower() else self._app
        try:
            await app(scope, receive, send_with_id)
        finally:
            _log(scope, request_id, status, started)

    def _count(self, scope: Scope, status: int, started: int) -> None:
        # Labels come from closed sets, never from the caller.
        method = scope["method"] if scope["method"] in _METHODS else "other"
        route = scope.get("packwell.route", "other")
        self._tally.request(method, route, status, time.perf_counter_ns() - started)


async def _refuse_slash(scope: Scope, receive: Receive, send: Send) -> None:
    refusal = InvalidParameter("the path holds an escaped '/', which no name may contain")
    await Answer.of_error(refusal).send(send)


def _log(scope: Scope, request_id: str, status: int, started: int) -> None:
    level = logging.DEBUG if scope["path"] in _ROUTINE else logging.INFO
    if log.isEnabledFor(level):
        # Neither headers nor the query are logged: either may hold a token.
        event(
            level,
            "request",
            request_id=request_id,
            method=scope["method"],
            path=scope["path"][:256],
            status=status,
            ms=round((time.perf_counter_ns() - started) / 1e6, 3),
            client=(scope.get("client") or [None])[0],
            **scope.get("packwell.outcome", {}),
        )
