"""One HTTP request: its headers, its query and its body as it arrives."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from urllib.parse import parse_qsl

from starlette.types import Message, Receive, Scope

from packwell.errors import InvalidParameter
from packwell.server.context import ClientLeft, RequestContext
from packwell.server.http.body import Body
from packwell.server.inference_service import InferenceService
from packwell.wire.documents import brief

_USABLE_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)
# How long a refused request's body is read and thrown away, before its connection is closed.
_LINGER_SECONDS = 5


class HttpRequest(RequestContext):
    """Made by the middleware, and completed by the route that matches."""

    body: Body

    def __init__(self, service: InferenceService, scope: Scope, receive: Receive) -> None:
        self.headers = {name.decode("latin-1"): v.decode("latin-1") for name, v in scope["headers"]}
        given = self.headers.get("x-request-id", "")
        super().__init__(given if _USABLE_ID.fullmatch(given) else None)
        self.service = service
        self.scope = scope
        self.peer: str | None = (scope.get("client") or [None])[0]
        self.path: dict[str, str] = {}
        self.query: dict[str, str] = {}
        self.route = "other"  # A metric's label, so it comes from a closed set.
        self.error_code: str | None = None
        self.streams_body = False  # The handler reads it, so `disconnected` must not.
        self._receive = receive
        self._unread = True

    def read_query(self) -> None:
        text = self.scope["query_string"].decode("latin-1")
        for name, value in parse_qsl(text, keep_blank_values=True):
            if self.query.setdefault(name, value) != value:
                raise InvalidParameter(f"the query gives {brief(name)} twice")

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yield the body as it arrives."""
        patience = self.service.settings.body_timeout
        while self._unread:
            try:
                async with asyncio.timeout(patience):
                    message = await self._next()
            except TimeoutError:
                self._unread = False
                raise InvalidParameter(f"the body stalled for {patience} seconds") from None
            if message["type"] == "http.disconnect":
                raise ClientLeft
            yield message.get("body", b"")

    async def disconnected(self) -> None:
        if self.streams_body and self._unread:
            await super().disconnected()
        while (await self._next())["type"] != "http.disconnect":
            pass

    @property
    def must_linger(self) -> bool:
        """Whether closing now would reset the connection, and so lose the answer on its way."""
        closes = self.scope["http_version"] == "1.0" or (
            self.headers.get("connection", "").lower() == "close"
        )
        return closes and self._unread and "expect" not in self.headers

    async def linger(self) -> None:
        """Read and drop the rest of the body, for a few seconds at most."""
        with suppress(TimeoutError, ClientLeft, InvalidParameter):
            async with asyncio.timeout(_LINGER_SECONDS):
                async for _ in self.chunks():
                    pass

    async def _next(self) -> Message:
        message = await self._receive()
        self._unread = message.get("more_body", False)
        return message
