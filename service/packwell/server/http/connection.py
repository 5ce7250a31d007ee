"""Extends uvicorn's HTTP/1.1 connection with a bound on what each of its stages may cost.

The app bounds the body of a request that it reads. The rest is here: the wait for a request, its
headers, and an answer that is not being read. uvicorn has no public hook for these, so this module
depends on the internals of its protocol class.
"""

import time
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from packwell.errors import Error, InvalidParameter, TooLarge
from packwell.server.http.request import BODY_ARRIVED
from packwell.server.http.response import HttpResponse
from packwell.server.http.routing import RESERVATION
from packwell.server.settings import Settings
from packwell.server.transport.byte_account import ByteAccount
from packwell.server.transport.connections import Progress, make_room, unacknowledged_bytes

_MOST_HEADER_BYTES = 1 << 16
_MOST_PIPELINED = 1024


class Connection(HttpToolsProtocol):
    """Serves one client. The server must call `check_timeouts` every so often."""

    def __init__(
        self, settings: Settings, account: ByteAccount, most_connections: int, **options: Any
    ) -> None:
        super().__init__(**options)
        self._settings = settings
        self._account = account
        self._most_connections = most_connections
        self._receiving = Progress()
        self._sending = Progress()
        # The request that is being served. With pipelining, uvicorn's `cycle` is a later one.
        self._active_cycle: Any = None
        self._in_headers = False
        self._header_bytes = 0
        self.last_request = self._waiting_since = time.monotonic()
        self._unacknowledged = 0  # as last seen, while an answer waited for its client

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        connections: set[Any] = self.connections
        make_room(connections, self._most_connections)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._active_cycle and not self._active_cycle.response_complete:
            self._active_cycle.disconnected = True
            self._active_cycle.message_event.set()
        super().connection_lost(exc)

    def evict(self) -> None:
        self.transport.abort()

    def check_timeouts(self, now: float) -> None:
        """Close the connection if its client has been too slow at the stage that it is in."""
        settings = self._settings
        if self.transport.get_write_buffer_size():
            self._waiting_since = now
            self._record_sent()
            pace = self._account.pace(settings.send_timeout, self._held_bytes)
            if self._sending.has_stalled(now, pace):
                self.transport.abort()  # Closing would wait for the client to read.
            return
        self._unacknowledged = 0
        if self._is_answering:
            self._waiting_since = now
            self._check_body(now)
        elif self._in_headers and now - self._waiting_since > settings.header_timeout:
            message = f"the headers took more than {settings.header_timeout} seconds"
            self._refuse(408, InvalidParameter(f"{message} (--header-timeout)"))
        elif not self._in_headers and now - self._waiting_since > settings.idle_timeout:
            self.transport.close()

    @property
    def waits_for_client(self) -> bool:
        return bool(self._unacknowledged) or not self._is_answering or self.cycle.more_body

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._header_bytes += len(data)
        try:
            while data:
                data = self._feed(data)
        except httptools.HttpParserError as error:
            self._refuse(400, InvalidParameter(f"the request is not valid HTTP/1.1: {error}"))
        if self._header_bytes > _MOST_HEADER_BYTES:
            self._refuse(431, TooLarge(f"the headers pass {_MOST_HEADER_BYTES} bytes"))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_headers = True
        self.last_request = self._waiting_since = time.monotonic()

    def on_headers_complete(self) -> None:
        self._in_headers = False
        self._header_bytes = 0
        if len(self.pipeline) >= _MOST_PIPELINED:
            raise httptools.HttpParserError("too many requests wait for their answers")
        super().on_headers_complete()
        if self.cycle and self.scope["method"] == "POST" and self.cycle.scope is self.scope:
            self.cycle.transport = _CoalescingTransport(self.transport)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        self._receiving.add(len(body))
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.scope[BODY_ARRIVED] = True  # type: ignore[literal-required]
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._waiting_since = time.monotonic()
        super().on_response_complete()

    def pause_writing(self) -> None:
        if self._unacknowledged:
            self._record_sent()
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._unacknowledged:
            self._record_sent()  # now, before new bytes hide those that have gone
        super().resume_writing()

    def _record_sent(self) -> None:
        """Count as progress the bytes that the client has acknowledged since the last call."""
        before = self._unacknowledged
        self._unacknowledged = unacknowledged_bytes(self.transport)
        if before:
            self._sending.add(max(before - self._unacknowledged, 0))
        else:
            self._sending.restart()

    @property
    def _held_bytes(self) -> int:
        """The size of the reservation of the request that is being served."""
        reservation = self._active_cycle and self._active_cycle.scope.get(RESERVATION)
        return reservation.size if reservation else 0

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        self._active_cycle = cycle
        self._receiving.restart()
        self._sending.restart()
        super()._start_asgi_task(cycle, app)

    def _check_body(self, now: float) -> None:
        """Drop a stalled body before the app's own timeout does, if others need its room."""
        pace = self._account.pace(self._settings.body_timeout, self._held_bytes)
        if self.flow.read_paused or self.cycle.waiting_for_100_continue:
            self._receiving.restart()  # It is the server that holds the body up.
            return
        has_stalled = self._receiving.has_stalled(now, pace) and self.cycle.more_body
        if has_stalled and self._account.is_short:
            self.transport.abort()

    def _should_upgrade(self) -> bool:
        """Keep uvicorn from starting a request that `_feed` will parse again."""
        return any(name == b"upgrade" for name, _ in self.headers)

    def _feed(self, data: bytes) -> bytes:
        """Parse `data`, and return what must be parsed next."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if not self._should_upgrade():
                raise httptools.HttpParserError("CONNECT is not supported") from None
            # The parser takes the body for another protocol's bytes. We decline every upgrade, so
            # a new parser gets the request as it would be without that header.
            version = self.parser.get_http_version().encode()
            lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            return b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
        return b""

    def _refuse(self, status: int, error: Error) -> None:
        """Answer with an error outside the app, and close the connection."""
        if self._is_answering and (self.pipeline or self.cycle.response_started):
            self.transport.abort()  # A refusal now would land inside another answer.
        elif not self.transport.is_closing():
            body = b"".join(HttpResponse.of_error(error).chunks)
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
                "content-type: application/json\r\nconnection: close\r\n"
                f"content-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
            self.transport.close()


class _CoalescingTransport:
    """Wraps the transport for one answer, and sends its head with its body to save a packet."""

    def __init__(self, transport: Any) -> None:
        self._transport = transport
        self._head: bytes | None = None
        self._has_started = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._has_started and data.startswith(b"HTTP/1.1 200"):
            self._head = data
            self._has_started = True
        elif self._head:
            head = self._head
            self._head = None
            self._transport.writelines([head, data])
        else:
            self._transport.write(data)
