"""FastAPI routes with the steps that every request takes: access, limits on the body, and errors.

FastAPI validates a route's parameters, serializes its result and describes it in OpenAPI. A `raw`
route carries tensors: its handler gets the request and gives the bytes, with no such work between.
"""

from collections.abc import Callable, Coroutine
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
from packwell.server.http.response import UNSENT_BYTES, HttpResponse
from packwell.server.inference.service import InferenceService
from packwell.server.transport.turns import request_turns
from packwell.wire.documents import brief, explain, loads

Handler = TypeVar("Handler", bound=Callable[..., Any])

RESERVATION = "packwell.reservation"
"""Its key in the scope, where the connection finds how much a slow client holds."""


async def _request() -> HttpRequest:
    return cast(HttpRequest, current_request.get())


async def _service() -> InferenceService:
    return (await _request()).service


CurrentRequest = Annotated[HttpRequest, Depends(_request)]
Service = Annotated[InferenceService, Depends(_service)]


class Route(APIRoute):
    """One method and path, and the `role` that it needs.

    With `raw`, FastAPI describes the route by that function's signature, and does not run it. With
    `upload`, the handler streams the body itself.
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
        **options: Any,
    ) -> None:
        options.setdefault("name", handler.__name__)
        options["name"] += "_at_version" * ("{version}" in path)
        super().__init__(
            path,
            raw or handler,
            methods=[method],
            operation_id=options["name"] + "_by_name" * ("{name}" in path),
            description=handler.__doc__,
            **options,
        )
        self.role, self.raw, self.upload = role, bool(raw), upload
        self.schema: Any = self.body_field and self.body_field.field_info.annotation
        self._handler = handler
        self._query = [parameter.alias for parameter in self.dependant.query_params]
        if raw:
            self.app = self._serve

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Any]]:
        async def serve_instead(_: Request) -> ASGIApp:
            return self._serve

        self._fastapi_handler = super().get_route_handler()
        return serve_instead

    async def _serve(self, scope: Scope, _: Receive, send: Send) -> None:
        request = cast(HttpRequest, current_request.get())
        request.route, request.path = self.path, scope["path_params"]
        request.streams_body = self.upload
        request.reservation = request.service.reservation(self.role, request.tenant)
        request.scope[RESERVATION] = request.reservation
        try:
            try:
                response = await self._respond(request, scope)
            except ClientLeft:
                response = HttpResponse(status=CLIENT_LEFT)
            except Exception as error:
                failure = request.public_error(error)
                request.error_code, response = failure.code, HttpResponse.of_error(failure)
                # A refused client may go on sending for seconds, and its bytes are of no more use.
                request.release()
            await _send(response, send)
        finally:
            request.release()

    async def _respond(self, request: HttpRequest, scope: Scope) -> HttpResponse:
        service = request.service
        service.authorize(self.role, request.headers, request.peer)
        if scope["query_string"]:
            self._read_query(request)
        if self.schema:
            request.body = Body(request.headers, service.settings, request.reservation.add)
            service.check_room(self.role, request.tenant)
            request.reservation.check(request.body.declared)
            while request.is_unread:
                request.body.add(await request.next_chunk())
        if self.role is not Role.OPEN:
            await request_turns().take(request)  # Its connection serves no other meanwhile.
        if self.raw:
            return cast(HttpResponse, await self._handler(request))
        return await self._through_fastapi(request, scope)

    def _read_query(self, request: HttpRequest) -> None:
        request.read_query(join_repeats=self.role is Role.RUN)
        # A mistyped `?version=` on a DELETE must not remove every version.
        if self.role is Role.CHANGE and (unknown := request.query.keys() - self._query):
            raise InvalidParameter(
                f"the query holds {brief(min(unknown))}; "
                f"this route takes {', '.join(self._query) or 'none'}"
            )

    async def _through_fastapi(self, request: HttpRequest, scope: Scope) -> HttpResponse:
        def parse() -> object:
            text = request.body.payload().require_document()
            return loads(text, self.schema, request.reservation.add)

        document = await request.service.submit(self.role, parse) if self.schema else None
        try:
            made = await self._fastapi_handler(_ParsedRequest(scope, document))
        except RequestValidationError as error:
            problems = [each | {"loc": each["loc"][1:]} for each in error.errors()]
            raise InvalidParameter(explain(problems)) from None
        headers = {"content-type": made.media_type} if made.body and made.media_type else {}
        response = HttpResponse([made.body] if made.body else [], headers, made.status_code)
        accepted = request.headers.get("accept-encoding", "")
        if response.size <= UNSENT_BYTES:
            return response.prepare(accepted)
        if self.role is not Role.CHANGE:  # A change that has been made must be reported.
            request.reservation.add(response.size)
        prepare = partial(response.prepare, accepted, keep_views=request.sends_views)
        return await request.service.translate(prepare)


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
    """Builds its `Route` at the first request. Building them all would add a tenth to a restart."""

    def __init__(self, line: str, handler: Callable[..., Any], role: Role, **options: Any) -> None:
        method, path = line.split()
        super().__init__(path, handler, methods=[method])
        self.method, self.role, self.is_raw = method, role, "raw" in options
        self.build = cache(partial(Route, method, path, handler, role, **options))
        self.app = lambda scope, receive, send: self.build().app(scope, receive, send)


class Routes(list[LazyRoute]):
    """The routes under one heading of the OpenAPI document, whose examples use `example_name`."""

    def __init__(self, heading: str, example_name: str = "") -> None:
        super().__init__()
        self.heading, self.example_name = heading, example_name

    def add(self, line: str, role: Role, **options: Any) -> Callable[[Handler], Handler]:
        """Register a handler for a line such as "GET /v2". Other options are `Route`'s."""

        def register(handler: Handler) -> Handler:
            self.append(LazyRoute(line, handler, role, tags=[self.heading], **options))
            return handler

        return register


async def _send(response: HttpResponse, send: Send) -> None:
    if response.size <= UNSENT_BYTES:
        await response.send(send)
        return
    # The last message waits until the client has read the rest, so slow readers stay counted.
    await response.send(send, more=True)
    await send({"type": "http.response.body", "body": b""})
