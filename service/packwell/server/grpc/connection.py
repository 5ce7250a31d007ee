"""Speaks HTTP/2 (RFC 9113) with one gRPC client, with a bound on what each frame may cost."""

import asyncio
import struct
import time
from collections.abc import Callable
from typing import Any

from packwell.server.grpc import frames, header_blocks
from packwell.server.grpc.frames import ErrorCode, FrameWriter, ProtocolError
from packwell.server.grpc.stream import RECEIVE_WINDOW, Stream
from packwell.server.settings import Settings
from packwell.server.transport.byte_account import Allowance, ByteAccount
from packwell.server.transport.connections import make_room
from packwell.server.transport.turns import FrameTurns

MOST_STREAMS = 256  # on one connection. A client holds further calls back.
_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_LARGEST_FRAME = 1 << 16
# This is twice the limit, so that somewhat too many headers fail only their own call.
_MOST_BLOCK_BYTES = 2 * header_blocks.MOST_HEADER_BYTES
_FRAMES_PER_CALL = 12  # Opening a call takes about as long as reading so many.
_HEADER_BYTES_PER_FRAME = 64  # Decoding so many takes about as long as one frame.
_MOST_UNSENT_BYTES = 1 << 19  # Past this, a client that does not read is not read either.
_LINGER_SECONDS = 1
_OUR_SETTINGS = {
    frames.MAX_CONCURRENT_STREAMS: MOST_STREAMS,
    frames.INITIAL_WINDOW_SIZE: RECEIVE_WINDOW,
    frames.MAX_FRAME_SIZE: _LARGEST_FRAME,
    frames.MAX_HEADER_LIST_SIZE: header_blocks.MOST_HEADER_BYTES,
}


class Http2Connection(asyncio.Protocol):
    """Reads a client's frames, and gives each new stream to `serve`.

    It joins uvicorn's set of `connections`, so the limit on connections, the checks of timeouts and
    the shutdown apply to it as they do to HTTP/1.1.
    """

    def __init__(
        self,
        settings: Settings,
        account: ByteAccount,
        connections: set[Any],
        most_connections: int,
        turns: FrameTurns,
        serve: Callable[[Stream], None],
    ) -> None:
        self._settings = settings
        self._account = account
        self._serve = serve
        self._connections = connections
        self._most_connections = most_connections
        self._turns = turns
        self._allowance = Allowance()
        self._streams: dict[int, Stream] = {}
        self._decoder = header_blocks.Decoder()
        self._unread = b""
        self._has_preface = False
        self._block: tuple[int, int, bytes] | None = None  # headers that await a CONTINUATION
        self._last_stream_id = self._received = 0
        self._send_window = frames.DEFAULT_WINDOW  # of a new stream
        self._is_paused = self._awaits_turn = self._is_stopping = False
        self.last_request = self._idle_since = time.monotonic()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._writer = FrameWriter(transport)
        self._peer = (transport.get_extra_info("peername") or (None, 0))[:2]
        payload = b"".join(struct.pack(">HI", *setting) for setting in _OUR_SETTINGS.items())
        self._writer.frame(frames.SETTINGS, 0, 0, payload)
        # Each stream's window bounds what arrives, so the connection's need not.
        self._writer.grant(0, frames.LARGEST_WINDOW - frames.DEFAULT_WINDOW)
        self._connections.add(self)
        make_room(self._connections, self._most_connections)

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.discard(self)
        self._close_streams()

    def data_received(self, data: bytes) -> None:
        if self._writer.is_open:
            self._unread = self._unread + data if self._unread else data
            if not self._is_paused:
                self._read_frames()

    def pause_writing(self) -> None:
        self._writer.is_full = True

    def resume_writing(self) -> None:
        self._writer.is_full = False
        self._writer.wake_senders()
        if not self._awaits_turn:
            self._resume_reading()

    # What uvicorn and `make_room` ask of a connection

    @property
    def waits_for_client(self) -> bool:
        return all(stream.waits_for_client for stream in self._streams.values())

    def evict(self) -> None:
        self._transport.abort()

    def check_timeouts(self, now: float) -> None:
        """End the connection, or any of its streams, whose client has been too slow."""
        settings = self._settings
        if self._has_stopped_reading(now):
            self._transport.abort()  # Closing would wait for the client to read.
        elif self._streams:
            for stream in list(self._streams.values()):
                stream.check_timeouts(now, self._account, settings)
        else:
            timeout = settings.idle_timeout if self._has_preface else settings.header_timeout
            if now - self._idle_since > timeout:
                self.shutdown()

    def retire(self, within: float) -> None:
        """Do nothing when uvicorn's shutdown delay begins, since calls are served through it."""

    def shutdown(self) -> None:
        """Take no more calls, and close when those under way have ended."""
        if not self._is_stopping:
            self._is_stopping = True
            self._writer.go_away(self._last_stream_id, ErrorCode.NO_ERROR)
        for stream in self._streams.values():
            stream.announce_stop()
        if not self._streams:
            self._writer.is_open = False
            self._transport.close()

    def _has_stopped_reading(self, now: float) -> bool:
        """Return whether the client has left the bytes that were sent to it unread for too long."""
        writer = self._writer
        unsent = self._transport.get_write_buffer_size()
        senders = [stream for stream in self._streams.values() if stream.is_sending]
        if not (unsent or senders):
            writer.progress.restart()
            return False
        writer.note_progress()
        pace = self._account.pace(
            self._settings.send_timeout, sum(stream.held for stream in senders)
        )
        return writer.progress.has_stalled(now, pace) and unsent > 0

    # Reading

    def _read_frames(self) -> None:
        """Handle the bytes that have arrived, and end the connection if they break the protocol."""
        try:
            if not self._has_preface:
                self._read_preface()
            if self._has_preface:
                self._unread = self._unread[self._read_whole_frames() :]
        except header_blocks.HeaderError as error:
            self._fail(ErrorCode.COMPRESSION_ERROR, str(error))
        except ProtocolError as error:
            self._fail(error.code, str(error))

    def _read_preface(self) -> None:
        if not _PREFACE.startswith(self._unread[: len(_PREFACE)]):
            tls = "with TLS" if self._settings.tls_cert else "without TLS"
            raise ProtocolError(f"this port serves gRPC, over HTTP/2 {tls}")
        if len(self._unread) >= len(_PREFACE):
            self._unread = self._unread[len(_PREFACE) :]
            self._has_preface = True

    def _read_whole_frames(self) -> int:
        """Handle each whole frame until reading must pause. Return how many bytes were used."""
        data = memoryview(self._unread)
        position = 0
        while len(data) - position >= frames.HEAD.size and self._writer.is_open:
            length_and_kind, flags, stream_id = frames.HEAD.unpack_from(data, position)
            length, kind = length_and_kind >> 8, length_and_kind & 0xFF
            if length > _LARGEST_FRAME:
                raise ProtocolError("a frame is too long", ErrorCode.FRAME_SIZE_ERROR)
            start = position + frames.HEAD.size
            end = start + length
            if end > len(data) or self._must_pause():
                break
            self._on_frame(kind, flags, stream_id & 0x7FFFFFFF, data[start:end])
            position = end
        return position

    def _must_pause(self) -> bool:
        """Take one frame from this turn's share, or else pause reading and return True."""
        if self._writer.is_full and self._transport.get_write_buffer_size() > _MOST_UNSENT_BYTES:
            self._is_paused = True
        elif self._turns.left <= 0:
            self._is_paused = self._awaits_turn = True
            self._turns.wait(self._resume_reading)
        else:
            self._turns.left -= 1
        if self._is_paused:
            self._transport.pause_reading()
        return self._is_paused

    def _resume_reading(self) -> None:
        self._awaits_turn = False
        if self._is_paused and not self._transport.is_closing():
            self._is_paused = False
            self._transport.resume_reading()
            self._read_frames()

    def _on_frame(self, kind: int, flags: int, stream_id: int, payload: memoryview) -> None:
        """Check a frame against the connection's state, and pass it to its handler."""
        frames.check(kind, stream_id, len(payload))
        if (kind == frames.CONTINUATION) != (self._block is not None):
            raise ProtocolError("a header block is interrupted, or has no start")
        if kind in frames.NEED_OPEN_STREAM and stream_id > self._last_stream_id:
            if not self._is_stopping:
                raise ProtocolError(f"stream {stream_id} has not been opened")
        elif kind == frames.DATA:
            self._on_data(flags, stream_id, payload)
        elif kind == frames.HEADERS:
            self._on_header_bytes(flags, stream_id, flags, bytes(frames.block_of(payload, flags)))
        elif kind == frames.CONTINUATION and self._block:
            first_flags, block_stream_id, start = self._block
            if block_stream_id != stream_id:
                raise ProtocolError("a header block is interrupted")
            self._on_header_bytes(first_flags, stream_id, flags, start + payload)
        elif kind == frames.WINDOW_UPDATE:
            self._on_window_update(stream_id, int.from_bytes(payload) & frames.LARGEST_WINDOW)
        elif kind == frames.RST_STREAM and stream_id in self._streams:
            self._streams[stream_id].close()
        elif kind == frames.SETTINGS and not flags & frames.ACK:
            self._on_settings(payload)
        elif kind == frames.PING and not flags & frames.ACK:
            self._writer.frame(frames.PING, frames.ACK, 0, payload)

    def _on_data(self, flags: int, stream_id: int, payload: memoryview) -> None:
        self._received += len(payload)
        if self._received > frames.LARGEST_WINDOW // 2:
            self._writer.grant(0, self._received)
            self._received = 0
        if stream := self._streams.get(stream_id):
            stream.on_data(frames.unpadded(payload, flags), len(payload))
            if flags & frames.END_STREAM:
                stream.on_end()
            self.last_request = max(self.last_request, stream.last_request)

    def _on_header_bytes(self, first_flags: int, stream_id: int, flags: int, block: bytes) -> None:
        """Keep a header block until it is whole, and then open its stream.

        `first_flags` are those of the HEADERS frame that began the block.
        """
        if len(block) > _MOST_BLOCK_BYTES:
            raise ProtocolError("the headers are too long", ErrorCode.ENHANCE_YOUR_CALM)
        if not flags & frames.END_HEADERS:
            self._block = first_flags, stream_id, block
            return
        self._block = None
        self._turns.left -= len(block) // _HEADER_BYTES_PER_FRAME
        headers = self._decoder.decode(block)  # even for a closed stream, to keep the table
        if stream_id > self._last_stream_id and not self._is_stopping:
            self._open(stream_id, headers)
        if first_flags & frames.END_STREAM and stream_id in self._streams:
            self._streams[stream_id].on_end()

    def _open(self, stream_id: int, headers: dict[str, str] | None) -> None:
        """Start a new stream, or refuse it if the connection has too many."""
        if stream_id % 2 == 0:
            raise ProtocolError("a client's stream must have an odd number")
        self._last_stream_id = stream_id
        if len(self._streams) >= MOST_STREAMS:
            self._writer.reset(stream_id, ErrorCode.REFUSED_STREAM)
            return
        self._turns.left -= _FRAMES_PER_CALL
        stream = Stream(
            stream_id,
            headers,
            self._peer,
            self._writer,
            self._send_window,
            self._allowance,
            self._forget,
        )
        self._streams[stream_id] = stream
        self.last_request = stream.last_request
        self._serve(stream)

    def _on_window_update(self, stream_id: int, increment: int) -> None:
        if not increment:
            raise ProtocolError("a window cannot grow by 0")
        if not stream_id:
            self._writer.window = frames.checked_window(self._writer.window + increment)
            self._writer.wake_senders()
        elif stream := self._streams.get(stream_id):
            stream.grow_send_window(increment)

    def _on_settings(self, payload: memoryview) -> None:
        """Apply the client's window and frame size, and acknowledge them."""
        window = self._send_window
        for setting, value in struct.iter_unpack(">HI", payload):
            if setting == frames.INITIAL_WINDOW_SIZE:
                window = frames.checked_window(value)
            elif setting == frames.MAX_FRAME_SIZE:
                if not frames.DEFAULT_FRAME_BYTES <= value < 1 << 24:
                    raise ProtocolError(f"a frame's limit cannot be {value}")
                self._writer.frame_bytes = value
        for stream in self._streams.values():
            stream.grow_send_window(window - self._send_window)
        self._send_window = window
        self._turns.left -= len(self._streams) + len(payload) // _HEADER_BYTES_PER_FRAME
        self._writer.frame(frames.SETTINGS, frames.ACK, 0, b"")

    # Ending

    def _forget(self, stream: Stream) -> None:
        del self._streams[stream.id]
        self._idle_since = time.monotonic()
        if self._is_stopping and not self._streams:
            self._linger()

    def _fail(self, code: ErrorCode, reason: str) -> None:
        """Tell the client which rule it broke, and end the connection."""
        self._writer.go_away(self._last_stream_id, code, reason)
        self._linger()
        self._close_streams()

    def _linger(self) -> None:
        """Close after a moment, since a late frame makes a closed socket drop what it holds."""
        if self._writer.is_open and not self._transport.is_closing():
            self._writer.is_open = False
            self._transport.write_eof()
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._transport.close)

    def _close_streams(self) -> None:
        self._writer.is_open = False
        self._unread = b""
        for stream in list(self._streams.values()):
            stream.close()
