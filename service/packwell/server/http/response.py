"""Holds an HTTP response as chunks, so that a tensor is sent from where it was computed."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from starlette.types import Receive, Scope, Send

from packwell.errors import Error, Overloaded, Unauthorized
from packwell.server.context import printable
from packwell.wire.compression import choose_coding, compress
from packwell.wire.documents import dumps
from packwell.wire.statuses import status_of
from packwell.wire.tensors import Chunk

# Below this, one copy and one write cost less than a write for each chunk.
_JOIN_BELOW = 1 << 16
# uvicorn takes an answer as sent while this much still waits in its buffer. If that were a view of
# a large chunk, a client that stopped reading would keep the whole chunk in memory.
UNSENT_BYTES = 1 << 16
_LARGE_CHUNK = 1 << 20
_FEW_CHUNKS = 16
# Room for a model's every unsupported node, but not for a vast value sent back whole.
_LONGEST_MESSAGE = 1 << 16

ErrorBody = Callable[[str, Error], object]
"""Gives an error, whose message is ready to send, the shape that a route's clients expect."""


def usual_error_body(message: str, error: Error) -> object:
    return {"error": message, "code": error.code}


@dataclass(slots=True)
class HttpResponse:
    """Holds a status, headers and a body. It is also an ASGI app that sends itself."""

    chunks: Sequence[Chunk] = ()
    headers: dict[str, str] = field(default_factory=dict)
    status: int = 200

    @classmethod
    def of(cls, value: object, status: int = 200) -> "HttpResponse":
        """Return a response whose body is `value` as JSON."""
        return cls([dumps(value)], {"content-type": "application/json"}, status)

    @classmethod
    def of_error(
        cls, error: Error, status: int | None = None, body: ErrorBody = usual_error_body
    ) -> "HttpResponse":
        """Return the response for an error, by default with the status of its class."""
        # A message may quote a file name or a header that is not valid Unicode.
        message = printable(str(error))
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
        response = cls.of(body(message, error), status or status_of(error))
        if isinstance(error, Overloaded):
            response.headers["retry-after"] = str(error.retry_after)
        elif isinstance(error, Unauthorized):
            response.headers["www-authenticate"] = "Bearer"
        return response

    @property
    def size(self) -> int:
        return sum(map(len, self.chunks))

    def prepare(self, accept_encoding: str, *, keep_views: bool = False) -> "HttpResponse":
        """Compress text if that is asked for, or else join the chunks. It blocks on a large body.

        `keep_views` says that the ASGI server takes a memoryview as a body, as uvicorn does.
        """
        # Tensors in binary barely shrink, and compressing them takes many times their run.
        is_text = self.headers.get("content-type", "").startswith(("application/json", "text/"))
        coding = choose_coding(accept_encoding) if self.status == 200 and is_text else None
        if coding:
            self.chunks = [compress(self.chunks, coding)]
            self.headers |= {"content-encoding": coding, "vary": "accept-encoding"}
        if not keep_views or self.size < _JOIN_BELOW:
            self.chunks = [b"".join(self.chunks)]
        else:
            self.chunks = [piece for chunk in self.chunks for piece in _with_copied_end(chunk)]
        return self

    async def send(self, send: Send, *, more: bool = False) -> None:
        """Send the head and the body. With `more`, leave it to the caller to end the response."""
        headers = [(name.encode(), value.encode()) for name, value in self.headers.items()]
        if self.status != 204:
            headers.append((b"content-length", b"%d" % self.size))
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        *chunks, last = self.chunks or [b""]
        for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            if len(chunk) > UNSENT_BYTES and len(chunks) > _FEW_CHUNKS:
                await asyncio.sleep(0)  # To a quick reader, `send` never waits.
        await send({"type": "http.response.body", "body": last, "more_body": more})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.send(send)


def _with_copied_end(chunk: Chunk) -> list[Chunk]:
    """Split a large chunk into a view and a copy of its end, which may stay in a send buffer."""
    if len(chunk) < _LARGE_CHUNK:
        return [chunk]
    view = memoryview(chunk)
    return [view[:-UNSENT_BYTES], bytes(view[-UNSENT_BYTES:])]
