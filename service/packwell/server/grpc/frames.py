"""Defines HTTP/2's frames (RFC 9113), checks those that arrive, and writes those that are sent."""

import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from packwell.server.grpc import header_blocks
from packwell.server.transport.connections import Progress, unacknowledged_bytes

HEAD = struct.Struct(">IBI")
"""A frame's length and kind in one word, its flags, and its stream."""

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS = range(5)
PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(5, 10)
NEED_OPEN_STREAM = (DATA, RST_STREAM, WINDOW_UPDATE)

END_STREAM = ACK = 0x1
END_HEADERS = 0x4
_PADDED = 0x8
_HAS_PRIORITY = 0x20

MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = range(3, 7)
DEFAULT_WINDOW = (1 << 16) - 1
LARGEST_WINDOW = (1 << 31) - 1
DEFAULT_FRAME_BYTES = 1 << 14

_FIXED_LENGTHS = {PRIORITY: 5, RST_STREAM: 4, PING: 8, WINDOW_UPDATE: 4}
_FOR_A_STREAM = (DATA, HEADERS, PRIORITY, RST_STREAM, CONTINUATION)
_FOR_THE_CONNECTION = (SETTINGS, PING, GOAWAY)


class ErrorCode(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    COMPRESSION_ERROR = 9
    ENHANCE_YOUR_CALM = 11


class ProtocolError(Exception):
    """The client has broken a rule of HTTP/2, which ends its connection."""

    def __init__(self, reason: str, code: ErrorCode = ErrorCode.PROTOCOL_ERROR) -> None:
        super().__init__(reason)
        self.code = code


def check(kind: int, stream_id: int, length: int) -> None:
    """Raise unless a client may send a frame of this kind and length on this stream."""
    if _FIXED_LENGTHS.get(kind, length) != length or (kind == SETTINGS and length % 6):
        raise ProtocolError(
            f"a frame of type {kind} has {length} bytes", ErrorCode.FRAME_SIZE_ERROR
        )
    misplaced = _FOR_THE_CONNECTION if stream_id else _FOR_A_STREAM
    if kind == PUSH_PROMISE or kind in misplaced:
        raise ProtocolError(f"a frame of type {kind} cannot be sent on stream {stream_id}")


def checked_window(size: int) -> int:
    """Return a flow-control window's new size, or raise if it is past the largest."""
    if size > LARGEST_WINDOW:
        raise ProtocolError("a window has grown too large", ErrorCode.FLOW_CONTROL_ERROR)
    return size


def unpadded(payload: memoryview, flags: int) -> memoryview:
    """Return a frame's payload without its padding."""
    if not flags & _PADDED:
        return payload
    if not payload or payload[0] >= len(payload):
        raise ProtocolError("a frame's padding is longer than the frame")
    return payload[1 : len(payload) - payload[0]]


def block_of(payload: memoryview, flags: int) -> memoryview:
    """Return the header bytes of a HEADERS frame."""
    block = unpadded(payload, flags)
    return block[_FIXED_LENGTHS[PRIORITY] :] if flags & _HAS_PRIORITY else block


class FrameWriter:
    """Writes one connection's frames. It copies what it is given, so it keeps no answer alive."""

    def __init__(self, transport: Any) -> None:
        self._transport = transport
        self.window = DEFAULT_WINDOW
        self.frame_bytes = DEFAULT_FRAME_BYTES
        self.is_open = True
        self.is_full = False
        self.written = 0
        self.acknowledged = 0
        self.progress = Progress()
        self._block_prefix = header_blocks.NO_TABLE
        self._senders: dict[Callable[[], None], None] = {}

    def frame(self, kind: int, flags: int, stream_id: int, payload: bytes | memoryview) -> None:
        self._write(HEAD.pack(len(payload) << 8 | kind, flags, stream_id) + payload)

    def headers(self, stream_id: int, block: bytes, *, is_last: bool = False) -> None:
        """Send a header block. With `is_last`, it ends the stream."""
        flags = END_HEADERS | END_STREAM if is_last else END_HEADERS
        self.frame(HEADERS, flags, stream_id, self._block_prefix + block)
        self._block_prefix = b""

    def data(self, stream_id: int, payload: memoryview) -> None:
        """Send bytes in as many frames as they need. The caller must have room in both windows."""
        pieces: list[bytes | memoryview] = []
        for start in range(0, len(payload), self.frame_bytes):
            piece = payload[start : start + self.frame_bytes]
            pieces += HEAD.pack(len(piece) << 8 | DATA, 0, stream_id), piece
        self.window -= len(payload)
        self._write(b"".join(pieces))

    def grant(self, stream_id: int, nbytes: int) -> None:
        """Let the client send `nbytes` more on a stream, or for stream 0 on the connection."""
        self.frame(WINDOW_UPDATE, 0, stream_id, nbytes.to_bytes(4))

    def reset(self, stream_id: int, code: ErrorCode) -> None:
        self.frame(RST_STREAM, 0, stream_id, code.to_bytes(4))

    def go_away(self, last_stream_id: int, code: ErrorCode, reason: str = "") -> None:
        self.frame(GOAWAY, 0, 0, struct.pack(">II", last_stream_id, code) + reason.encode())

    def note_progress(self) -> None:
        """Add to `progress` what the client has acknowledged since the last call."""
        acknowledged = self.written - unacknowledged_bytes(self._transport)
        self.progress.add(acknowledged - self.acknowledged)
        self.acknowledged = acknowledged

    def add_sender(self, wake: Callable[[], None]) -> None:
        """Have `wake` called once, when the connection may take more. Senders take turns."""
        self._senders[wake] = None

    def remove_sender(self, wake: Callable[[], None]) -> None:
        self._senders.pop(wake, None)

    def wake_senders(self) -> None:
        senders = self._senders
        self._senders = {}
        for wake in senders:
            wake()

    def _write(self, data: bytes) -> None:
        if self.is_open and not self._transport.is_closing():
            self.written += len(data)
            self._transport.write(data)
