"""Wraps FastAPI's routes in the steps that every request takes: access, limits, and errors.

FastAPI validates a route's parameters, serializes its result and describes it in OpenAPI. A `raw`
route carries tensors: its handler gets the request and gives the bytes, with no such work between.
"""

import inspect
from collections.abc import Callable, Coroutine, Iterable
from functools import cache, partial
from typing import Annotated, Any, TypeVar, cast

from fastapi import Depends, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette import routing
from starlette.types import ASGIApp, Receive, Scope, Send

from packwell.errors import InvalidParameter
from packwell.server.access import Role
from packwell.server.context import CLIENT_LEFT, ClientLeft, current_request
from packwell.server.http.body import Body
from packwell.server.http.request import HttpRequest
from packwell.server.http.response import UNSENT_BYTES, ErrorBody, HttpResponse, usual_error_body
from packwell.server.transport.turns import request_turns
from packwell.server.worker import Worker
from packwell.wire.documents import Document, brief, explain

Handler = TypeVar("Handler", bound=Callable[..., Any])

RESERVATION = "packwell.reservation"
"""The scope's key for the reservation, by which the connection knows what a slow client holds."""


async def _current_request() -> HttpRequest:
    return cast(HttpRequest, current_request.get())


async def _current_worker() -> Worker:
    return (await _current_request()).worker


CurrentRequest = Annotated[HttpRequest, Depends(_current_request)]
CurrentWorker = Annotated[Worker, Depends(_current_worker)]


class Route(APIRoute):
    """Serves one method and path, for requests that may take `role`.

    With `raw`, FastAPI describes the route by that function's signature, and does not run it. With
    `upload`, the handler streams the body itself. A tenant's key is refused unless it `takes_keys`.
    A change refuses a query with a parameter that it lacks, and so does a route with `exact_query`.
    """

    def __init__(
        self,
        method: str,
        path: str,
        handler: Callable[..., Any],
        role: Role,
        *,
        raw: Callable[..., Any] | None = None,
        upload: bool = False,
        takes_keys: bool = False,
        exact_query: bool = False,
        error_body: ErrorBody = usual_error_body,
        **options: Any,
    ) -> None:
        name = options.pop("name", handler.__name__)
        if "{version}" in path:
            name += "_at_version"
        super().__init__(
            path,
            raw or handler,
            methods=[method],
            name=name,
            operation_id=f"{name}_by_name" if "{name}" in path else name,
            description=handler.__doc__,
            **options,
        )
        self.role = role
        self.is_raw = bool(raw)
        self.is_upload = upload
        self.takes_keys = takes_keys
        self.error_body = error_body
        # A mistyped `?version=` on a DELETE must not remove every version.
        self._has_exact_query = exact_query or role is Role.CHANGE
        parameters = inspect.signature(raw or handler).parameters.values()
        self.schema: Any = _body_schema(parameters)
        self._handler = handler
        # Every parameter of a query is optional, and no other parameter of a change is.
        self._query_names = [
            parameter.name for parameter in parameters if parameter.default is not parameter.empty
        ]

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Any]]:
        """Have FastAPI hand each request to `serve`, which calls FastAPI's own handler later."""

        async def serve_instead(_: Request) -> ASGIApp:
            return self.serve

        self._fastapi_handler = super().get_route_handler()
        return serve_instead

    async def serve(self, scope: Scope, _: Receive, send: Send) -> None:
        """Answer the current request, with an error if need be, and then release its bytes."""
        request = cast(HttpRequest, current_request.get())
        request.route = self.path
        request.path_params = scope["path_params"]
        request.streams_body = self.is_upload
        request.reservation = request.worker.new_reservation(self.role, request.tenant)
        request.scope[RESERVATION] = request.reservation
        try:
            try:
                response = await self._respond(request, scope)
            except ClientLeft:
                response = HttpResponse(status=CLIENT_LEFT)
            except Exception as error:
                failure = request.public_error(error)
                request.error_code = failure.code
                response = HttpResponse.of_error(failure, body=self.error_body)
                # A refused client may go on sending for seconds, and its bytes are of no more use.
                request.release()
            await _send(response, send)
        finally:
            request.release()

    async def _respond(self, request: HttpRequest, scope: Scope) -> HttpResponse:
        """Authorize and admit a request, receive its body, and return the handler's response."""
        worker = request.worker
        await request.admit(self.role, self.takes_keys)
        if scope["query_string"]:
            self._read_query(request)
        if self.schema:
            request.body = Body(request.headers, worker.settings, request.reservation.add)
            worker.check_room(self.role, request.tenant)
            request.reservation.check(request.body.declared_size)
            while request.has_more_body:
                request.body.add(await request.next_chunk())
            if request.key_name and request.has_waited_for_body:  # The key may be gone by now.
                await request.admit(self.role, self.takes_keys, counts=False)
        if self.role is not Role.OPEN:
            # Its connection serves no other meanwhile.
            await request_turns().take(request.key_name or request)
        if self.is_raw:
            return cast(HttpResponse, await self._handler(request))
        return await self._through_fastapi(request, scope)

    def _read_query(self, request: HttpRequest) -> None:
        """Parse the query, and if it must be exact, refuse a parameter that the route lacks."""
        request.read_query(join_repeats=self.role is Role.RUN)
        if self._has_exact_query and (unknown := request.query.keys() - self._query_names):
            raise InvalidParameter(
                f"the query holds {brief(min(unknown))}; "
                f"this route takes {', '.join(self._query_names) or 'none'}"
            )

    async def _through_fastapi(self, request: HttpRequest, scope: Scope) -> HttpResponse:
        """Let FastAPI validate the parameters, call the handler and serialize its result."""
        document = await self._parse_body(request) if self.schema else None
        try:
            result = await self._fastapi_handler(_ParsedRequest(scope, document))
        except RequestValidationError as error:
            problems = [problem | {"loc": problem["loc"][1:]} for problem in error.errors()]
            raise InvalidParameter(explain(problems)) from None
        headers = {"content-type": result.media_type} if result.body and result.media_type else {}
        response = HttpResponse([result.body] if result.body else [], headers, result.status_code)
        accepted = request.headers.get("accept-encoding", "")
        if response.size <= UNSENT_BYTES:
            return response.prepare(accepted)
        if self.role is not Role.CHANGE:  # A change that has been made must be reported.
            request.reservation.add(response.size)
        return await request.worker.translations.call(
            response.prepare, accepted, keep_views=request.sends_views
        )

    async def _parse_body(self, request: HttpRequest) -> object:
        """Parse and validate the body on a thread, in a queue that holds up no run."""
        worker = request.worker
        if self.role is Role.RUN:
            return await worker.translations.call_for(request.tenant, request.document, self.schema)
        queue = worker.changes if self.role is Role.CHANGE else worker.reads
        return await queue.call(request.document, self.schema)


class _ParsedRequest(Request):
    """Gives FastAPI a body that we parsed, since it may have been compressed or unlabelled."""

    def __init__(self, scope: Scope, document: object) -> None:
        super().__init__({**scope, "headers": [(b"content-type", b"application/json")]})
        self._document = document

    async def body(self) -> bytes:
        return b"{}"

    async def json(self) -> object:
        return self._document


class LazyRoute(routing.Route):
    """Builds its `Route` at the first request. Building them all would slow a start by a tenth."""

    def __init__(self, line: str, handler: Callable[..., Any], role: Role, **options: Any) -> None:
        method, path = line.split()
        super().__init__(path, handler, methods=[method])
        self.method = method
        self.role = role
        self.is_raw = "raw" in options
        self.build = cache(partial(Route, method, path, handler, role, **options))
        self.app = self._serve

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self.build()
        app = route.serve if self.is_raw else route.app
        await app(scope, receive, send)


class Routes(list[LazyRoute]):
    """Lists the routes under one heading of the OpenAPI document. Examples use `example_name`.

    The `options` are those of each of its routes.
    """

    def __init__(self, heading: str, example_name: str = "", **options: Any) -> None:
        super().__init__()
        self._options = options | {"tags": [heading]}
        self.heading = heading
        self.example_name = example_name

    def add(self, line: str, role: Role, **options: Any) -> Callable[[Handler], Handler]:
        """Register a handler for a line such as "GET /v2". Other options are `Route`'s."""

        def register(handler: Handler) -> Handler:
            self.append(LazyRoute(line, handler, role, **(self._options | options)))
            return handler

        return register


def _body_schema(parameters: Iterable[inspect.Parameter]) -> type[Document] | None:
    """Return the schema of the parameter that takes the JSON body, or None if none does."""
    for parameter in parameters:
        if inspect.isclass(parameter.annotation) and issubclass(parameter.annotation, Document):
            return parameter.annotation
    return None


async def _send(response: HttpResponse, send: Send) -> None:
    """Send a response, and return only when no more than a buffer's worth is still unsent."""
    if response.size <= UNSENT_BYTES:
        await response.send(send)
        return
    # The last message waits until the client has read the rest, so slow readers stay counted.
    await response.send(send, more=True)
    await send({"type": "http.response.body", "body": b""})
