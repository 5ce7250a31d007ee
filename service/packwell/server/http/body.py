"""Collects an HTTP request's body within its limits, and splits it into JSON and binary data."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from packwell.errors import Error, InvalidParameter, TooLarge
from packwell.server.inference.requests import LIGHT_BYTES
from packwell.server.settings import Settings, flag_for
from packwell.server.transport.receive_buffer import (
    ALIGNMENT,
    GrowingBuffer,
    ReceiveBuffer,
    aligned,
)
from packwell.wire import npy
from packwell.wire.compression import Inflater
from packwell.wire.documents import Reserve, brief, uncounted
from packwell.wire.json_arrays import Text
from packwell.wire.tensors import JSON_LENGTH_HEADER

_LIGHT_BINARY_BYTES = 1 << 22  # Binary tensors need no parse, but may have to be copied.


@dataclass(frozen=True, slots=True)
class Payload:
    """A whole body, split up. A `raw` one is a tensor's bytes alone, as Triton allows."""

    form: Literal["document", "npy", "raw"]
    document: Text
    binary: memoryview

    def require_document(self) -> Text:
        """Return the JSON, or raise if the body has another form."""
        if self.form != "document":
            raise InvalidParameter("the body must be JSON, or start with it")
        return self.document


def byte_count(headers: Mapping[str, str], name: str) -> int | None:
    """Return the value of a header that holds a length, or None if it is absent."""
    if (text := headers.get(name)) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise InvalidParameter(f"{name.title()} is {brief(text)}; it must be a number of bytes")
    return int(text)


def media_type(headers: Mapping[str, str]) -> str:
    """Return the Content-Type in lower case and without its parameters, or "" if there is none."""
    return headers.get("content-type", "").partition(";")[0].strip().lower()


def check_size(size: int, settings: Settings, setting: str, what: str) -> None:
    """Raise `TooLarge`, with `what` as its subject, if a size is past the named setting."""
    limit = getattr(settings, setting)
    if size > limit:
        raise TooLarge(f"{what} is past the limit of {limit} bytes ({flag_for(setting)})")


class Body:
    """Collects a body through `add`, on the event loop. `payload` then does the slow part.

    Both call `reserve` before they take memory.
    """

    def __init__(
        self, headers: Mapping[str, str], settings: Settings, reserve: Reserve = uncounted
    ) -> None:
        self._headers = headers
        self._settings = settings
        self._reserve = reserve
        self._media_type = media_type(headers)
        if self._media_type.startswith("multipart/"):
            raise InvalidParameter(
                "the body is a multipart form; send the file itself as the body, "
                "as curl's --data-binary @FILE does"
            )
        self._json_length = byte_count(headers, JSON_LENGTH_HEADER)
        self._coding = headers.get("content-encoding", "")
        self._is_compressed = bool(self._coding) and Inflater(self._coding).active
        self.declared_size = byte_count(headers, "content-length") or 0
        self._payload: Payload | Error | None = None
        self._lock = threading.Lock()
        self._head = b""
        self.nbytes = 0
        self._check_limits(self.declared_size)
        # Tensors of known length go straight to where they will be read.
        self._buffer: ReceiveBuffer | GrowingBuffer
        is_binary = self._json_length is not None or self._is_npy()
        if is_binary and self.declared_size > LIGHT_BYTES and not self._is_compressed:
            self._buffer = ReceiveBuffer(self.declared_size, self._json_length or 0, reserve)
        else:
            self._buffer = GrowingBuffer(reserve)

    def add(self, chunk: bytes | bytearray | memoryview) -> None:
        """Append a chunk as it arrives, or raise if the body has passed a limit."""
        if len(self._head) < len(npy.MAGIC) and not self._is_compressed:
            self._head += chunk[: len(npy.MAGIC)]
        end = self.nbytes + len(chunk)
        self._check_limits(max(end, self.declared_size))
        self._buffer.add(chunk)
        self.nbytes = end

    @property
    def is_light(self) -> bool:
        """Whether it takes only microseconds to get the JSON, and to parse it."""
        if self._is_compressed or self.nbytes > _LIGHT_BINARY_BYTES:
            return False
        if isinstance(self._buffer, ReceiveBuffer):
            return (self._json_length or 0) <= LIGHT_BYTES
        return self.nbytes <= LIGHT_BYTES

    def payload(self) -> Payload:
        """Return the body inflated and split. Any thread may call it, and the work is done once."""
        with self._lock:
            if self._payload is None:
                try:
                    self._payload = self._inflate() if self._is_compressed else self._split()
                except Error as error:
                    self._payload = type(error)(str(error))  # without its traceback's frames
        if isinstance(self._payload, Error):
            raise type(self._payload)(str(self._payload))
        return self._payload

    def _split(self) -> Payload:
        """Separate the JSON from the binary data, which is moved to an aligned place if need be."""
        data = self._buffer.finish()
        if isinstance(data, bytearray) and self._json_length is None and not self._is_npy():
            return Payload("document", data, memoryview(b""))
        json_length = self._json_length or 0
        if json_length > self.nbytes:
            raise InvalidParameter(
                f"Inference-Header-Content-Length is {json_length}; "
                f"the body has only {self.nbytes} bytes"
            )
        if isinstance(data, bytearray):
            data += bytes(ALIGNMENT)
            whole = aligned(memoryview(data), self.nbytes, json_length)
            whole[:] = memoryview(data)[: self.nbytes]
        else:
            whole = data
        if not json_length:
            return Payload("npy" if self._json_length is None else "raw", b"", whole)
        if json_length > LIGHT_BYTES:
            self._reserve(json_length)
        return Payload("document", bytes(whole[:json_length]), whole[json_length:])

    def _is_npy(self) -> bool:
        return self._media_type == npy.MEDIA_TYPE or self._head.startswith(npy.MAGIC)

    def _check_limits(self, size: int) -> None:
        """Raise if a body of this size is too large, or if its JSON is."""
        check_size(size, self._settings, "max_request_bytes", "the body")
        # Content-Type is optional, so the first bytes may have to tell JSON from a .npy file.
        has_known_form = len(self._head) >= len(npy.MAGIC) or self._media_type == "application/json"
        if self._json_length is not None:
            check_size(self._json_length, self._settings, "max_json_bytes", "the JSON")
        elif has_known_form and not self._is_npy():
            check_size(size, self._settings, "max_json_bytes", "the JSON")

    def _inflate(self) -> Payload:
        """Decompress into a second body, which applies the same limits, and return its payload."""
        plain_headers = {**self._headers, "content-encoding": "", "content-length": "0"}
        body = Body(plain_headers, self._settings, self._reserve)
        inflater = Inflater(self._coding)
        try:
            for piece in inflater.feed(self._buffer.finish()):
                body.add(piece)
            inflater.finish()
        except Error:
            self._reserve(-2 * body.nbytes)  # The request may wait long before it is refused.
            raise
        return body.payload()
