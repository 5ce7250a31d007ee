"""The one middleware, which every HTTP request enters: it gives an id, counts and logs."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from packwell.errors import InvalidParameter
from packwell.server.context import current_request
from packwell.server.http.request import HttpRequest
from packwell.server.http.response import HttpResponse
from packwell.server.inference_service import InferenceService
from packwell.server.logs import event, log

CLIENT_LEFT = 499  # As nginx logs it.

_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "DELETE"})
# Machines ask for these every few seconds.
_ROUTINE = frozenset({"/v2/health/live", "/v2/health/ready", "/metrics"})


class RequestMiddleware:
    def __init__(self, app: ASGIApp, service: InferenceService) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, status = HttpRequest(self._service, scope, receive), CLIENT_LEFT

        async def send_for_request(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request.id.encode())]
                if request.must_close:
                    message["headers"].append((b"connection", b"close"))
                # Counted before the client has its answer, so that its next scrape includes it.
                _count(request, status)
            elif not message.get("more_body") and request.must_linger:
                await send({**message, "more_body": True})
                await request.linger()
                message = {"type": "http.response.body", "body": b""}
            await send(message)

        # Routing sees the decoded path, where a name with a slash would pass for another route.
        app = _refuse_slash if b"%2f" in (scope.get("raw_path") or b"").lower() else self._app
        previous = current_request.set(request)
        try:
            await app(scope, receive, send_for_request)
        finally:
            current_request.reset(previous)
            _log(request, status)


async def _refuse_slash(scope: Scope, receive: Receive, send: Send) -> None:
    refusal = InvalidParameter("the path holds an escaped '/', which no name may contain")
    await HttpResponse.of_error(refusal).send(send)


def _count(request: HttpRequest, status: int) -> None:
    method = request.scope["method"] if request.scope["method"] in _METHODS else "other"
    elapsed = time.perf_counter_ns() - request.arrived_ns
    request.service.metrics.request(method, request.route, status, elapsed)


def _log(request: HttpRequest, status: int) -> None:
    level = logging.DEBUG if request.scope["path"] in _ROUTINE else logging.INFO
    if log.isEnabledFor(level):
        # Neither headers nor the query are logged: either may hold a token.
        fields = {
            "request_id": request.id,
            "method": request.scope["method"],
            "path": request.scope["path"][:256],
            "status": status,
            "ms": round((time.perf_counter_ns() - request.arrived_ns) / 1e6, 3),
            "client": request.peer,
        }
        if request.error_code:
            fields["code"] = request.error_code
        event(level, "request", exc_info=False, **fields)
