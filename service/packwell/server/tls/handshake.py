"""Takes a new connection through TLS's handshake, under the limits that all connections have."""

import asyncio
import logging
import ssl
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from packwell.server.logs import event
from packwell.server.settings import Settings
from packwell.server.tls.transport import TlsTransport
from packwell.server.transport.connections import make_room
from packwell.server.transport.turns import HandshakeTurns

_USE_HTTPS = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n"
    b'{"error":"this port serves TLS: use https://","code":"invalid_parameter"}'
)


def with_tls(
    connect: Callable[..., asyncio.Protocol],
    context: ssl.SSLContext,
    settings: Settings,
    connections: set[Any],
    most_connections: int,
) -> Callable[..., asyncio.Protocol]:
    """Return a factory of protocols that puts TLS under those of the factory `connect`."""
    turns = HandshakeTurns()
    return partial(_Handshake, context, settings, connections, most_connections, turns, connect)


class _Handshake(asyncio.Protocol):
    """Shakes hands with one client, and then passes it to the protocol `connect(**options)`.

    Until then it stands in uvicorn's set of `connections`, so the limit on connections, the checks
    of timeouts and the shutdown apply to it.
    """

    waits_for_client = True

    def __init__(
        self,
        context: ssl.SSLContext,
        settings: Settings,
        connections: set[Any],
        most_connections: int,
        turns: HandshakeTurns,
        connect: Callable[..., asyncio.Protocol],
        **options: Any,
    ) -> None:
        self._timeout = settings.header_timeout
        self._connections = connections
        self._most_connections = most_connections
        self._turns = turns
        self._connect = connect
        self._options = options
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self.last_request = time.monotonic()

    def connection_made(self, transport: Any) -> None:
        self._tcp = transport
        self._connections.add(self)
        make_room(self._connections, self._most_connections)

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.discard(self)
        self._turns.forget(self._step)

    def data_received(self, data: bytes) -> None:
        self._incoming.write(data)
        self._tcp.pause_reading()
        self._turns.wait(self._step)

    def _step(self) -> None:
        """Take the handshake as far as the bytes that have arrived allow."""
        if self._tcp.is_closing():
            return
        self._tcp.resume_reading()
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            self._tcp.write(self._outgoing.read())
        except ssl.SSLError as error:
            self._refuse(error)
        else:
            self._connections.discard(self)
            protocol = self._connect(**self._options)
            TlsTransport(self._tcp, self._tls, self._incoming, self._outgoing, protocol).start()

    def _refuse(self, error: ssl.SSLError) -> None:
        """Send TLS's alert, or to a client of plain HTTP an answer that it can read, and close."""
        event(logging.DEBUG, "handshake failed", reason=error.reason)
        self._tcp.write(_USE_HTTPS if error.reason == "HTTP_REQUEST" else self._outgoing.read())
        self._tcp.close()

    # What uvicorn and `make_room` ask of a connection

    def evict(self) -> None:
        self._tcp.abort()

    def check_timeouts(self, now: float) -> None:
        """End the connection if its handshake has taken longer than headers may."""
        if now - self.last_request > self._timeout:
            self._tcp.abort()

    def retire(self, within: float) -> None:
        """Do nothing when uvicorn's shutdown delay begins, since clients are served through it."""

    def shutdown(self) -> None:
        """End the connection, which has no request to finish."""
        self._tcp.abort()
