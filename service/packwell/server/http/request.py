"""One request, as a route sees it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from urllib.parse import parse_qsl

from starlette.types import Message, Receive, Scope

from packwell.errors import InvalidParameter
from packwell.server.http.body import Body
from packwell.server.inference_service import Service
from packwell.server.scheduling import ClientLeft
from packwell.wire.documents import AnyDocument, brief, loads

# How long a refused request's body is read and thrown away, before its connection is closed.
_LINGER_SECONDS = 5


class Call:
    body: Body
    headers: dict[str, str]
    id: str
    started: int
    queued: int
    picked: int
    """When the request arrived, joined a queue and left it, by `time.perf_counter_ns`."""

    def __init__(self, service: Service, scope: Scope, receive: Receive) -> None:
        self.service = service
        self.scope = scope
        self.headers, self.id, self.started = scope["packwell"]
        self.path: dict[str, str] = scope["path_params"]
        self.query: dict[str, str] = {}
        self._receive = receive
        self._unread = True

    @property
    def name(self) -> str:
        return self.path["name"]

    @property
    def version(self) -> int | None:
        return positive("version", self.path.get("version", self.query.get("version")))

    def read_query(self) -> None:
        text = self.scope["query_string"].decode("latin-1")
        for name, value in parse_qsl(text, keep_blank_values=True):
            if self.query.setdefault(name, value) != value:
                raise InvalidParameter(f"the query gives {brief(name)} twice")

    def document(self, schema: type[AnyDocument]) -> AnyDocument:
        """The body, on a route that reads no tensor data."""
        return loads(self.body.payload().require_document(), schema)

    async def chunks(self) -> AsyncIterator[bytes]:
        """The body, as it arrives."""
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

    async def left(self) -> None:
        """Returns when the client has gone."""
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
        with contextlib.suppress(TimeoutError, ClientLeft, InvalidParameter):
            async with asyncio.timeout(_LINGER_SECONDS):
                async for _ in self.chunks():
                    pass

    async def _next(self) -> Message:
        message = await self._receive()
        self._unread = message.get("more_body", False)
        return message


def positive(name: str, text: str | None) -> int | None:
    if text is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 19 and int(text)):
        raise InvalidParameter(f"{name} is {brief(text)}; it must be a positive integer")
    return int(text)
