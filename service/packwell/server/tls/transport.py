"""Encrypts a connection, and keeps the behaviour of TCP's transport that our limits rely on.

The event loop's own TLS transport does not. It encrypts all of a write at once, which copies an
answer outside the byte account, and leaves that copy out of its buffer's size, which hides a
stalled client. It also cannot half-close, and its `close` waits for the client's goodbye.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from packwell.wire.tensors import Chunk

_RECORD_BYTES = 1 << 14  # the most that one record of TLS holds
_PIECE_BYTES = 1 << 16  # A slow reader keeps about two such pieces in encrypted form.
_PIECES_PER_TURN = 8  # A quick reader then takes about half a millisecond of the loop's turn.


class TlsTransport(asyncio.Protocol):
    """Is the protocol of the transport `tcp`, and the transport of `protocol`.

    What is written waits where it lies, and is encrypted in pieces as the socket takes them.
    """

    def __init__(
        self,
        tcp: Any,
        tls: ssl.SSLObject,
        incoming: ssl.MemoryBIO,
        outgoing: ssl.MemoryBIO,
        protocol: Any,
    ) -> None:
        self._tcp = tcp
        self._tls = tls
        self._incoming = incoming
        self._outgoing = outgoing
        self._protocol = protocol
        self._unsent: deque[Chunk] = deque()
        self._unsent_bytes = 0
        self._is_tcp_full = self._is_protocol_paused = self._awaits_turn = False
        self._is_ending = self._is_closing = False  # `write_eof` sets the first, and `close` both.

    def start(self) -> None:
        """Take over a connection whose handshake has ended, with any bytes that followed that."""
        self._tcp.set_protocol(self)
        self._protocol.connection_made(self)
        self.data_received(b"")

    # What TCP's transport calls

    def data_received(self, data: bytes) -> None:
        if self._is_ending or self._tcp.is_closing():
            return
        self._incoming.write(data)
        try:
            plain, has_ended = self._decrypt()
        except ssl.SSLError:
            self.abort()
            return
        self._flush()  # TLS has messages of its own, such as the handshake's last.
        if plain:
            self._protocol.data_received(plain)
        if has_ended:
            self.close()

    def eof_received(self) -> bool:
        self.close()
        return True  # TCP stays open until `close` has sent the rest.

    def connection_lost(self, error: Exception | None) -> None:
        self._unsent.clear()
        self._unsent_bytes = 0
        protocol = self._protocol
        self._protocol = None  # A cycle would keep the buffers until the next collection.
        protocol.connection_lost(error)

    def pause_writing(self) -> None:
        self._is_tcp_full = True

    def resume_writing(self) -> None:
        self._is_tcp_full = False
        self._send_next_turn()  # TCP may be calling from within a write.

    # What the protocol calls

    def write(self, data: Chunk) -> None:
        self.writelines([data])

    def writelines(self, chunks: Iterable[Chunk]) -> None:
        if self._is_ending or self._tcp.is_closing():
            return
        for chunk in filter(len, chunks):
            self._unsent.append(chunk)
            self._unsent_bytes += len(chunk)
        self._send()

    def write_eof(self) -> None:
        self._is_ending = True
        self._send()

    def close(self) -> None:
        self._is_ending = self._is_closing = True
        self._send()

    def abort(self) -> None:
        self._tcp.abort()

    def is_closing(self) -> bool:
        return self._is_closing or self._tcp.is_closing()

    def pause_reading(self) -> None:
        self._tcp.pause_reading()

    def resume_reading(self) -> None:
        self._tcp.resume_reading()

    def get_write_buffer_size(self) -> int:
        """Return the bytes that the kernel has yet to take, whether encrypted already or not."""
        encrypted: int = self._tcp.get_write_buffer_size()
        return self._unsent_bytes + encrypted

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == "sslcontext":  # uvicorn takes a request's scheme from this.
            return self._tls.context
        return self._tcp.get_extra_info(name, default)

    def _decrypt(self) -> tuple[bytes, bool]:
        """Return the content of all whole records, and whether the client has said goodbye."""
        records = []
        try:
            while record := self._tls.read(_RECORD_BYTES):
                records.append(record)
        except ssl.SSLWantReadError:
            return b"".join(records), False
        return b"".join(records), True

    def _send(self) -> None:
        """Encrypt what TCP has room for, up to one turn's share, and pause or end as needed."""
        for _ in range(_PIECES_PER_TURN):
            if not self._can_send:
                break
            self._tls.write(self._take_piece())
            self._flush()
        if self._tcp.is_closing():
            return
        if self._can_send:
            self._send_next_turn()
        elif self._is_ending and not self._unsent:
            self._end()
        self._control_flow()

    @property
    def _can_send(self) -> bool:
        return bool(self._unsent) and not (self._is_tcp_full or self._tcp.is_closing())

    def _send_next_turn(self) -> None:
        def resume() -> None:
            self._awaits_turn = False
            self._send()

        if not self._awaits_turn:
            self._awaits_turn = True
            asyncio.get_running_loop().call_soon(resume)

    def _take_piece(self) -> bytes:
        """Remove the next piece from the unsent chunks. Short ones go together, to save records."""
        parts = []
        room = _PIECE_BYTES
        while self._unsent and room:
            chunk = memoryview(self._unsent.popleft())
            if len(chunk) > room:
                self._unsent.appendleft(chunk[room:])
            parts.append(chunk[:room])
            room -= len(parts[-1])
        self._unsent_bytes -= _PIECE_BYTES - room
        return b"".join(parts)

    def _flush(self) -> None:
        if self._outgoing.pending:
            self._tcp.write(self._outgoing.read())

    def _control_flow(self) -> None:
        """Keep the protocol paused while a chunk waits, so that its answer stays counted."""
        must_pause = self._is_tcp_full or bool(self._unsent)
        if must_pause != self._is_protocol_paused:
            self._is_protocol_paused = must_pause
            if must_pause:
                self._protocol.pause_writing()
            else:
                self._protocol.resume_writing()

    def _end(self) -> None:
        """Say TLS's goodbye, which OpenSSL sends only once, and close or half-close TCP."""
        with suppress(ssl.SSLError):  # It asks for the client's goodbye, which we need not await.
            self._tls.unwrap()
        self._flush()
        if self._is_closing:
            self._tcp.close()
        else:
            self._tcp.write_eof()
