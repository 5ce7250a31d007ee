"""Routes as a table, and the steps that every request takes on the way to one.

Bodies may be binary, compressed or unlabelled, so FastAPI's own body parsing cannot serve here.
A handler is a plain function of a `Call`, run on a thread of its role's queue.
"""

import inspect
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.types import Receive, Scope, Send

from packwell.errors import Error, InvalidParameter, Overloaded
from packwell.server import access
from packwell.server.access import Role
from packwell.server.http.body import Body
from packwell.server.http.middleware import CLIENT_LEFT
from packwell.server.http.request import Call
from packwell.server.http.response import Answer
from packwell.server.inference_service import Service
from packwell.server.logs import event
from packwell.server.scheduling import ClientLeft
from packwell.wire.documents import Document, brief

_LARGE_ANSWER = 1 << 20

Handler = TypeVar("Handler", bound=Callable[[Call], Any])


@dataclass(frozen=True)
class Route:
    """A handler gives an `Answer`, or a value to send as JSON. One that is async reads its body."""

    method: str
    path: str
    role: Role
    handler: Callable[[Call], Any]
    body: type[Document] | None = None
    answer: object = None
    """For a handler that gives an `Answer`: the type of its JSON, or its media type."""
    upload: bool = False
    """Whether the body is a file, which the handler streams."""
    statuses: tuple[int, ...] = (200,)
    query: Mapping[str, str] = field(default_factory=dict)
    """What the query may hold, with a description of each."""


class Routes(list[Route]):
    """The routes under one heading of the OpenAPI document."""

    def __init__(self, heading: str, example_name: str = "") -> None:
        super().__init__()
        self.heading = heading
        self.example_name = example_name

    def add(self, line: str, role: Role, **details: Any) -> Callable[[Handler], Handler]:
        """Register a handler for a line such as "GET /v2"."""
        method, path = line.split()

        def register(handler: Handler) -> Handler:
            self.append(Route(method, path, role, handler, **details))
            return handler

        return register


class Endpoint:
    """The ASGI app of one path, with a route for each of its methods."""

    def __init__(self, service: Service, routes: Mapping[str, Route]) -> None:
        self._service = service
        self._routes = routes
        self._on_loop = {m for m, r in routes.items() if inspect.iscoroutinefunction(r.handler)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call(self._service, scope, receive)
        route = self._routes["GET" if scope["method"] == "HEAD" else scope["method"]]
        scope["packwell.route"] = route.path
        try:
            self._admit(route, call)
            if route.method in self._on_loop:
                answer = _as_answer(await route.handler(call))
            else:
                answer = await self._through_queue(route, call)
        except ClientLeft:
            answer = Answer(status=CLIENT_LEFT)
        except Exception as error:
            answer = _as_failure(error, call)
        await self._deliver(answer, call, send)

    async def _deliver(self, answer: Answer, call: Call, send: Send) -> None:
        size = answer.size
        if size < _LARGE_ANSWER and not call.must_linger:
            await answer.send(send)
            return
        # The last message waits until the client has read the rest, so slow readers are counted.
        self._service.held += size
        try:
            await answer.send(send, more=True)
            if call.must_linger:
                await call.linger()
            await send({"type": "http.response.body", "body": b""})
        finally:
            self._service.held -= size

    def _admit(self, route: Route, call: Call) -> None:
        peer = (call.scope.get("client") or [None])[0]
        settings, changes = self._service.settings, route.role is Role.CHANGE
        if changes and not (settings.token or settings.admin_token):
            self._service.check_changeable()  # First, or the advice would be to set a token.
        access.check(route.role, settings, call.headers, peer)
        if changes:
            self._service.check_changeable()
        if call.scope["query_string"]:
            call.read_query()
            # A mistyped `?version=` on a DELETE must not remove every version.
            if changes and (unknown := call.query.keys() - route.query.keys()):
                raise InvalidParameter(
                    f"the query holds {brief(min(unknown))}; "
                    f"this route takes {', '.join(route.query) or 'none'}"
                )

    async def _through_queue(self, route: Route, call: Call) -> Answer:
        service, held = self._service, 0
        queue = service.queues[route.role]
        try:
            if route.body:
                call.body = Body(call.headers, service.settings)
                queue.check_room()
                async for chunk in call.chunks():
                    call.body.add(chunk)
                    service.check_room_for(len(chunk))
                    service.held += len(chunk)
                    held += len(chunk)
            call.queued = time.perf_counter_ns()
            return await queue.run(lambda: self._perform(route, call), call.left)
        finally:
            service.held -= held

    def _perform(self, route: Route, call: Call) -> Answer:
        call.picked = time.perf_counter_ns()
        try:
            answer = _as_answer(route.handler(call))
            if route.role is Role.CHANGE:
                self._service.count_work()
            accepted = call.headers.get("accept-encoding", "")
            return answer.prepare(accepted, keep_views=self._service.sends_views)
        except Exception as error:
            # Here, and not on the loop: a traceback in a future would keep the operator alive.
            return _as_failure(error, call)


def _as_answer(value: object) -> Answer:
    return value if isinstance(value, Answer) else Answer.of(value)


def _as_failure(error: Exception, call: Call) -> Answer:
    if isinstance(error, MemoryError):
        error = Overloaded("the server is out of memory; try again, or send less")
    elif not isinstance(error, Error):
        event(logging.ERROR, "request failed", exc_info=True, request_id=call.id)
        error = Error(f"internal error; the server's log has the cause, under request {call.id}")
    call.scope["packwell.outcome"] = {"code": error.code}
    return Answer.of_error(error)
