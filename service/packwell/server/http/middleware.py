"""Gives every HTTP request an id, and counts and logs it. This is the only middleware."""

from time import perf_counter_ns

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from packwell.errors import InvalidParameter
from packwell.server.context import CLIENT_LEFT, current_request
from packwell.server.http.request import HttpRequest
from packwell.server.http.response import HttpResponse
from packwell.server.worker import Worker

_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "DELETE"})
_POLLED_BY_CONSOLE = ("overview", "registrations", "families", "families/{name}", "usage/hours")
# Machines ask for these every few seconds.
_ROUTINE = frozenset(
    {"/v2/health/live", "/v2/health/ready", "/metrics"}
    | {f"/api/v1/{end}" for end in _POLLED_BY_CONSOLE}
)


class RequestMiddleware:
    """Makes the `HttpRequest` for each request, and records how that ends.

    `sends_views` says that the ASGI server takes a memoryview as a body, as uvicorn does.
    """

    def __init__(self, app: ASGIApp, worker: Worker, sends_views: bool = False) -> None:
        self._app = app
        self._worker = worker
        self._sends_views = sends_views

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = HttpRequest(self._worker, scope, receive)
        status = CLIENT_LEFT
        request.sends_views = self._sends_views
        method = scope["method"] if scope["method"] in _METHODS else "other"

        async def send_for_request(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                ids = [(name.encode(), value.encode()) for name, value in request.answer_headers]
                message["headers"] = [*message["headers"], *ids]
                if request.must_close:
                    message["headers"].append((b"connection", b"close"))
                # Counted before the client has its answer, so that its next scrape includes it.
                elapsed = perf_counter_ns() - request.arrived_ns
                self._worker.metrics.record_request(method, request.route, status, elapsed)
            elif not message.get("more_body") and request.must_linger:
                await send({**message, "more_body": True})
                await request.linger()
                message = {"type": "http.response.body", "body": b""}
            await send(message)

        # Routing sees the decoded path, where a name with a slash would pass for another route.
        has_escaped_slash = b"%2f" in (scope.get("raw_path") or b"").lower()
        app = _refuse_slash if has_escaped_slash else self._app
        previous = current_request.set(request)
        try:
            await app(scope, receive, send_for_request)
        finally:
            current_request.reset(previous)
            route = request.route
            path = scope["path"]
            is_routine = route in _ROUTINE
            self._worker.request_log.record(
                request, scope["method"], route, path, status, is_routine
            )


async def _refuse_slash(scope: Scope, receive: Receive, send: Send) -> None:
    refusal = InvalidParameter("the path holds an escaped '/', which no name may contain")
    await HttpResponse.of_error(refusal).send(send)
