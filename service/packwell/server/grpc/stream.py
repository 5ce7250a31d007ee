"""Moves one gRPC call's messages over its HTTP/2 stream, under flow control and timeouts."""

import asyncio
import math
import re
import struct
import time
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple
from urllib.parse import quote

from packwell.errors import Error, InvalidParameter, Overloaded, Unavailable
from packwell.server.context import ClientLeft
from packwell.server.grpc import frames, header_blocks
from packwell.server.grpc.frames import ErrorCode, FrameWriter, ProtocolError
from packwell.server.settings import Settings
from packwell.server.transport.byte_account import Allowance, ByteAccount, Reservation
from packwell.server.transport.connections import Progress
from packwell.server.transport.receive_buffer import ReceiveBuffer
from packwell.wire.documents import Reserve, uncounted
from packwell.wire.tensors import Chunk

RECEIVE_WINDOW = 1 << 18
"""What a client may send ahead of the message that is being read."""
LONGEST_MESSAGE = frames.LARGEST_WINDOW - RECEIVE_WINDOW

_PREFIX = struct.Struct(">BI")
# Copying a message this short costs less than a buffer of its own, or a frame for each part.
_SHORT_MESSAGE = 1 << 14
_PIECE_BYTES = 1 << 18  # what a stream writes in one turn
_TIMEOUT = re.compile(r"([0-9]{1,8})([HMSmun])")
_SECONDS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_ANSWER_HEADERS = header_blocks.encode(
    [
        (":status", "200"),
        ("content-type", "application/grpc"),
        ("grpc-accept-encoding", "identity,deflate,gzip"),
    ]
)


class Status(IntEnum):
    """The status codes of gRPC that this server sends."""

    OK = 0
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class Prefix(NamedTuple):
    """The five bytes that come before each message, decoded."""

    is_compressed: bool
    size: int


class Stream:
    """Reads and writes the messages of one call.

    `headers` is None if they were too long. The coroutines raise `ClientLeft` once the stream is
    closed.
    """

    def __init__(
        self,
        stream_id: int,
        headers: dict[str, str] | None,
        peer: tuple[str | None, int],
        writer: FrameWriter,
        send_window: int,
        allowance: Allowance,
        on_close: Callable[["Stream"], None],
    ) -> None:
        self.id = stream_id
        self.headers = headers
        self.peer = peer
        self._writer = writer
        self._on_close = on_close
        self._send_window = send_window
        self._receive_window = RECEIVE_WINDOW
        self.last_request = time.monotonic()
        self._deadline = self.last_request + _timeout_seconds((headers or {}).get("grpc-timeout"))
        self.allowance = allowance  # shared by all streams of the connection
        self.reservations: set[Reservation] = set()
        self.running = 0  # how many of its requests are being served
        self.is_closed = self.is_stopping = self._has_ended = self._has_answered = False
        self._waiters: list[asyncio.Future[None]] = []
        # Arriving bytes are skipped, or else go to the message being read, or else wait.
        self._to_skip: float = 0
        self._message: ReceiveBuffer | None = None
        self._read_ahead = bytearray()
        self._reserve_ahead: Reserve = uncounted
        self._read_error: Error | None = None
        self._receiving: Progress | None = None
        self._sending: Progress | None = None
        self._written_until = 0  # where its last data ends, among the connection's bytes

    # Reading

    async def read_prefix(self, *, may_idle: bool = False) -> Prefix | None:
        """Return the next message's prefix, or None after the last message.

        With `may_idle`, no timeout applies between messages, and None is also returned once the
        server is stopping.
        """
        while True:
            if may_idle and self.is_stopping:
                return None
            if len(self._read_ahead) >= _PREFIX.size:
                break
            if self._has_ended and not self._read_ahead:
                return None
            await self._wait_for_bytes(_PREFIX.size, is_idle=may_idle and not self._read_ahead)
        self.last_request = time.monotonic()
        self._receiving = None
        is_compressed, size = _PREFIX.unpack(self._take(_PREFIX.size))
        return Prefix(bool(is_compressed), size)

    async def read_message(self, size: int, reserve: Reserve) -> memoryview:
        """Return the message whose prefix was read. If `reserve` refuses it, it is skipped."""
        if size <= min(len(self._read_ahead), _SHORT_MESSAGE):
            data = self._take(size)
            reserve(size)
            return memoryview(data)
        # A request's last field is its last tensor, which is aligned if the end is.
        self._message = message = ReceiveBuffer(size, size, reserve)
        self._fill(memoryview(self._take(min(size, len(self._read_ahead)))))
        try:
            while message.missing:
                await self._wait_for_bytes(message.missing)
        finally:
            self._message = self._receiving = None
        return message.view

    def skip(self, size: float = math.inf) -> None:
        """Drop a message whose prefix was read, or by default all that may still come."""
        dropped = self._take(int(min(size, len(self._read_ahead))))
        self._to_skip = size - len(dropped)

    def count_ahead(self, reserve: Reserve) -> None:
        """Have `reserve` count the bytes that arrive before a reader asks for them."""
        reserve(len(self._read_ahead))
        self._reserve_ahead = reserve

    def on_data(self, data: memoryview, padded_size: int) -> None:
        """Take in the payload of a DATA frame, whose size with its padding is `padded_size`."""
        self._receive_window -= padded_size
        if self._receive_window < 0:
            raise ProtocolError("a stream has passed its window", ErrorCode.FLOW_CONTROL_ERROR)
        if self._receiving:
            self._receiving.add(len(data))
        if self._message:
            wanted = self._message.missing
            self._fill(data[:wanted])
            data = data[wanted:]
        if self._to_skip:
            skipped = int(min(self._to_skip, len(data)))
            self._to_skip = self._to_skip - skipped
            data = data[skipped:]
        if data:
            try:
                self._reserve_ahead(len(data))
                self._read_ahead += data
            except Overloaded as error:  # With bytes lost, no later message could be found.
                self.finish(Status.UNAVAILABLE, str(error), [("packwell-code", error.code)])
        if not self._message or self._receive_window < self._message.missing:
            self.wake()

    def on_end(self) -> None:
        """Note that the client has sent its last frame."""
        self._has_ended = True
        self.wake()

    def _take(self, size: int) -> bytearray:
        """Remove and return the first `size` of the bytes that were read ahead."""
        taken = self._read_ahead[:size]
        del self._read_ahead[:size]
        if not self.is_closed:
            self._reserve_ahead(-size)
        return taken

    def _fill(self, data: memoryview) -> None:
        """Add bytes to the message being read. If there is no room, skip the rest of it."""
        assert self._message
        try:
            self._message.add(data)
        except Overloaded as error:
            self._to_skip = self._message.missing - len(data)
            self._read_error = Overloaded(str(error))
            self._message = None
        else:
            if not self._message.missing:
                self._message = None

    async def _wait_for_bytes(self, wanted: int, *, is_idle: bool = False) -> None:
        """Let the client send `wanted` bytes, and wait until some have come."""
        if self._read_error:
            raise self._take_read_error()
        if self._has_ended:
            raise InvalidParameter("the call ended without a whole message")
        needed = min(int(self._to_skip) + wanted, LONGEST_MESSAGE)
        if self._receive_window < needed + RECEIVE_WINDOW // 2:
            self._grant(needed + RECEIVE_WINDOW - len(self._read_ahead) - self._receive_window)
        if is_idle:
            self._receiving = None
        elif not self._receiving:
            self._receiving = Progress()
        await self.changed()

    def _grant(self, nbytes: int) -> None:
        if not self.is_closed:
            self._receive_window += nbytes
            self._writer.grant(self.id, nbytes)

    def _take_read_error(self) -> Error:
        """Forget the error as it is raised, since its traceback will lead back to this stream."""
        error = self._read_error
        self._read_error = None
        assert error
        return error

    # Writing

    def start_answer(self, metadata: Sequence[header_blocks.Header] = ()) -> None:
        """Send the answer's headers, unless they have been sent."""
        if not (self._has_answered or self.is_closed):
            self._has_answered = True
            self._writer.headers(self.id, _ANSWER_HEADERS + header_blocks.encode(metadata))

    async def send(self, chunks: Sequence[Chunk]) -> None:
        """Send one message. When it returns, only copies of the last bytes are still held."""
        self.start_answer()
        size = sum(map(len, chunks))
        chunks = [_PREFIX.pack(False, size), *chunks]
        # A copy that had to wait for the client would double what the answer holds.
        if size <= _SHORT_MESSAGE and _PREFIX.size + size <= self._room_to_send:
            chunks = [b"".join(chunks)]
        self._sending = Progress()
        try:
            for chunk in chunks:
                await self._send_chunk(memoryview(chunk), self._sending)
        finally:
            self._sending = None

    def finish(
        self, status: Status, details: str = "", trailers: Sequence[header_blocks.Header] = ()
    ) -> None:
        """End the call with a status, unless it has ended."""
        if self.is_closed:
            return
        fields = [("grpc-status", str(status.value)), *trailers]
        if details:
            fields.append(("grpc-message", quote(details, safe=" !\"#$&'()*+,/:;<=>?@[]^`{|}")))
        head = b"" if self._has_answered else _ANSWER_HEADERS
        self._writer.headers(self.id, head + header_blocks.encode(fields), is_last=True)
        if not self._has_ended:  # This tells the client to stop sending.
            self._writer.reset(self.id, ErrorCode.NO_ERROR)
        self.close()

    def grow_send_window(self, nbytes: int) -> None:
        self._send_window = frames.checked_window(self._send_window + nbytes)
        if self._sending:
            self.wake()

    @property
    def _room_to_send(self) -> int:
        if self._writer.is_full or self.is_closed:
            return 0
        return min(self._send_window, self._writer.window, _PIECE_BYTES)

    async def _send_chunk(self, rest: memoryview, progress: Progress) -> None:
        """Send bytes as the windows allow, and let other streams write between the pieces."""
        writer = self._writer
        while rest:
            if (size := min(len(rest), self._room_to_send)) <= 0:
                writer.add_sender(self.wake)
                try:
                    await self.changed()
                finally:
                    writer.remove_sender(self.wake)
                continue
            writer.data(self.id, rest[:size])
            self._send_window -= size
            self._written_until = writer.written
            progress.add(size)
            if rest := rest[size:]:
                await asyncio.sleep(0)

    # Waiting and ending

    async def changed(self) -> None:
        """Wait until anything happens to the stream."""
        if not self.is_closed:
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            try:
                await waiter
            finally:
                self._waiters.remove(waiter)
        if self.is_closed:
            raise ClientLeft

    def wake(self) -> None:
        """Resume every coroutine that waits in `changed`."""
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def announce_stop(self) -> None:
        """Tell the call that the server is stopping, so that it ends at its next idle moment."""
        self.is_stopping = True
        self.wake()

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._on_close(self)
            self.wake()

    @property
    def waits_for_client(self) -> bool:
        return not self.running

    def evict(self) -> None:
        self.finish(
            Status.UNAVAILABLE, "too many calls are open, and this one was the longest idle"
        )

    @property
    def is_sending(self) -> bool:
        return self._sending is not None

    @property
    def held(self) -> int:
        """The bytes that this call's requests have reserved."""
        return sum(reservation.size for reservation in self.reservations)

    def check_timeouts(self, now: float, account: ByteAccount, settings: Settings) -> None:
        """Fail the call if its deadline has passed, or if a message has stalled either way."""
        if now > self._deadline:
            self.finish(Status.DEADLINE_EXCEEDED, "the call's deadline has passed")
        if self._receiving:
            pace = account.pace(settings.body_timeout, self.held)
            if self._receiving.has_stalled(now, pace):
                stalled = f"the message stalled for {pace.seconds} seconds"
                self._read_error = InvalidParameter(stalled)
                self.wake()
        if self._sending:
            writer = self._writer
            pace = account.pace(settings.send_timeout, self.held)
            if self._send_window > 0 or writer.acknowledged < self._written_until:
                # It waits only for the connection, so it moves as long as that does.
                self._sending.since = max(self._sending.since, writer.progress.since)
            if self._sending.has_stalled(now, pace):
                details = f"the answer went unread for {pace.seconds} seconds"
                self.finish(Status.UNAVAILABLE, details, [("packwell-code", Unavailable.code)])


def _timeout_seconds(timeout: str | None) -> float:
    """Return the seconds in a `grpc-timeout` header, or infinity if it is absent or malformed."""
    match = timeout and _TIMEOUT.fullmatch(timeout)
    return int(match[1]) * _SECONDS[match[2]] if match else math.inf
