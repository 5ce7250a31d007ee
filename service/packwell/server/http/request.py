"""Reads one HTTP request: its headers, its query, and its body as it arrives."""

import asyncio
import time
from contextlib import nullcontext, suppress
from urllib.parse import parse_qs

from starlette.types import Message, Receive, Scope

from packwell.errors import InvalidParameter
from packwell.server.context import ClientLeft
from packwell.server.http.body import Body
from packwell.server.settings import LEAST_PROGRESS
from packwell.server.worker import Worker, WorkerRequest
from packwell.wire.documents import AnyDocument, brief, loads

BODY_ARRIVED = "packwell.body_arrived"
"""`Connection` sets this key in the scope. The body then cannot stall, and needs no timer."""
_NO_TIMER = nullcontext()
# How long a refused request's body is read and thrown away, before its connection is closed.
_LINGER_SECONDS = 5
_LINGER_PAUSE_SECONDS = 0.25  # After this, a client that waits for leave to send is not sending.


class HttpRequest(WorkerRequest):
    """Holds a request's state. The middleware makes it, and the route that matches completes it."""

    body: Body
    sends_views: bool

    def __init__(self, worker: Worker, scope: Scope, receive: Receive) -> None:
        headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        client = scope.get("client")
        super().__init__(worker, headers, client[0] if client else None)
        self.scope = scope
        self.path_params: dict[str, str] = {}
        self.query: dict[str, str] = {}
        self.route = "other"  # A metric's label, so it comes from a closed set.
        self.streams_body = False  # The handler reads it, so `disconnected` must not.
        self._receive = receive
        self.has_more_body = True
        self.has_waited_for_body = False
        self._stalled = False
        self._received = self._received_at_progress = 0
        self._waited = 0.0  # for the body, since its last progress

    @property
    def tenant(self) -> str:
        """The name under which a run's bytes and its place in the queue are counted."""
        return self.path_params.get("name", "")

    def release(self) -> None:
        """Free the body and the reservation. A connection's timers may keep the request itself."""
        self.reservation.close()
        vars(self).pop("body", None)

    def document(self, schema: type[AnyDocument]) -> AnyDocument:
        """Parse and validate the JSON of a body that has arrived. It blocks."""
        return loads(self.body.payload().require_document(), schema, self.reservation.add)

    def read_query(self, *, join_repeats: bool) -> None:
        """Parse the query string into `query`, and refuse a name that has two values.

        With `join_repeats`, `a=4&a=6` is read as `a=4,6`, since HTTP libraries write a pair that
        way.
        """
        text = self.scope["query_string"].decode("latin-1")
        for name, values in parse_qs(text, keep_blank_values=True).items():
            differ = len(set(values)) > 1
            if differ and not join_repeats:
                raise InvalidParameter(f"the query gives {brief(name)} twice")
            self.query[name] = ",".join(values) if differ else values[0]

    async def next_chunk(self) -> bytes:
        """Return the body's next bytes, or raise if it stalls. Call it while `has_more_body`."""
        timeout = self.worker.settings.body_timeout
        started = time.monotonic()
        has_arrived = BODY_ARRIVED in self.scope
        self.has_waited_for_body |= not has_arrived
        timer = _NO_TIMER if has_arrived else asyncio.timeout(timeout - self._waited)
        try:
            async with timer:
                message = await self._next_message()
        except TimeoutError:
            self._stalled = True
            raise InvalidParameter(f"the body stalled for {timeout} seconds") from None
        if message["type"] == "http.disconnect":
            raise ClientLeft
        chunk: bytes = message.get("body", b"")
        self._received += len(chunk)
        self._waited += time.monotonic() - started
        if self._received - self._received_at_progress >= LEAST_PROGRESS:
            self._received_at_progress = self._received
            self._waited = 0
        is_empty = not (self._received or self.has_more_body)
        if is_empty and "upgrade" in self.headers and self._announces_body:
            # Only inside another program, whose server we cannot mend.
            raise InvalidParameter("the body was lost to the Upgrade header; send it as HTTP/1.1")
        return chunk

    async def disconnected(self) -> None:
        if self.streams_body and self.has_more_body:
            await super().disconnected()
        while (await self._next_message())["type"] != "http.disconnect":
            pass

    @property
    def must_close(self) -> bool:
        """Whether the rest of the body may never come, so that no request can follow it."""
        return self._stalled or (self.has_more_body and "expect" in self.headers)

    @property
    def must_linger(self) -> bool:
        """Whether closing now would reset the connection, and so lose the answer on its way."""
        closes = (
            self.must_close
            or self.scope["http_version"] == "1.0"
            or self.headers.get("connection", "").lower() == "close"
        )
        return closes and self.has_more_body

    async def linger(self) -> None:
        """Read and drop the rest of the body, for a few seconds at most."""
        pause = _LINGER_PAUSE_SECONDS if self.must_close else None
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while self.has_more_body:
                    await asyncio.wait_for(self._next_message(), pause)

    @property
    def _announces_body(self) -> bool:
        return "transfer-encoding" in self.headers or self.headers.get("content-length", "0") != "0"

    async def _next_message(self) -> Message:
        message = await self._receive()
        self.has_more_body = message.get("more_body", False)
        return message
