"""An HTTP request's body: held to its limits as it arrives, then inflated and split."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from packwell.errors import InvalidParameter, TooLarge
from packwell.server.settings import Settings, flag_for
from packwell.wire import npy
from packwell.wire.compression import Inflater
from packwell.wire.documents import brief
from packwell.wire.tensors import JSON_LENGTH_HEADER

# Kernels read the first tensor in place, so it starts on a cache line.
_ALIGNMENT = 64


@dataclass(frozen=True, slots=True)
class Payload:
    """A whole body. A `raw` one is a tensor's bytes alone, as the binary extension allows."""

    form: Literal["document", "npy", "raw"]
    document: bytes
    binary: memoryview

    def require_document(self) -> bytes:
        if self.form != "document":
            raise InvalidParameter("the body must be JSON, or start with it")
        return self.document


def byte_count(headers: Mapping[str, str], name: str) -> int | None:
    if (text := headers.get(name)) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise InvalidParameter(f"{name.title()} is {brief(text)}; it must be a number of bytes")
    return int(text)


def refuse_form(headers: Mapping[str, str]) -> None:
    if headers.get("content-type", "").lower().startswith("multipart/"):
        raise InvalidParameter(
            "the body is a multipart form; send the file itself as the body, "
            "as curl's --data-binary @FILE does"
        )


def check_size(size: int, settings: Settings, limit: str, what: str) -> None:
    if size > getattr(settings, limit):
        raise TooLarge(
            f"{what} is past the limit of {getattr(settings, limit)} bytes ({flag_for(limit)})"
        )


class Body:
    """Collects a body on the event loop. `payload` does the slow part, on another thread."""

    def __init__(self, headers: Mapping[str, str], settings: Settings) -> None:
        refuse_form(headers)
        self._settings = settings
        self._media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        self._json_length = byte_count(headers, JSON_LENGTH_HEADER)
        self._inflater = Inflater(headers.get("content-encoding", ""))
        self._declared = byte_count(headers, "content-length") or 0
        self._chunks: deque[bytes] = deque()
        self._size = 0
        self._head = b""
        self._check(self._declared)
        # Tensors of known length go straight to where they will be read, and so are held once.
        self._room: memoryview | None = None
        binary = self._json_length is not None or self._is_npy()
        if binary and self._declared and not self._inflater.active:
            self._room = self._make_room(self._declared)

    def add(self, chunk: bytes) -> None:
        if self._room is None:
            self._chunks.append(chunk)
        else:
            self._room[self._size : self._size + len(chunk)] = chunk
        self._size += len(chunk)
        if not self._inflater.active:
            self._look_at(chunk)
        self._check(max(self._size, self._declared))

    def payload(self) -> Payload:
        if self._inflater.active:
            self._inflate()
        if self._json_length is None and not self._is_npy():
            document = b"".join(self._chunks)
            self._chunks.clear()
            return Payload("document", document, memoryview(b""))
        split = self._json_length or 0
        if split > self._size:
            raise InvalidParameter(
                f"Inference-Header-Content-Length is {split}; the body has only {self._size} bytes"
            )
        whole = self._whole()
        if split:
            return Payload("document", bytes(whole[:split]), whole[split:])
        return Payload("npy" if self._json_length is None else "raw", b"", whole)

    def _look_at(self, chunk: bytes) -> None:
        if len(self._head) < len(npy.MAGIC):
            self._head += chunk[: len(npy.MAGIC)]

    def _is_npy(self) -> bool:
        return self._media_type == npy.MEDIA_TYPE or self._head.startswith(npy.MAGIC)

    def _check(self, size: int) -> None:
        check_size(size, self._settings, "max_request_bytes", "the body")
        # Content-Type is optional, so the first bytes may have to tell JSON from a .npy file.
        known = len(self._head) >= len(npy.MAGIC) or self._media_type == "application/json"
        if self._json_length is not None or (known and not self._is_npy()):
            length = size if self._json_length is None else self._json_length
            check_size(length, self._settings, "max_json_bytes", "the JSON")

    def _inflate(self) -> None:
        compressed, self._chunks, self._size = self._chunks, deque(), 0
        while compressed:
            for piece in self._inflater.feed(compressed.popleft()):
                self._chunks.append(piece)
                self._size += len(piece)
                self._look_at(piece)
                self._check(self._size)
        self._inflater.finish()

    def _make_room(self, size: int) -> memoryview:
        room = np.empty(size + _ALIGNMENT, np.uint8)
        start = -(room.ctypes.data + (self._json_length or 0)) % _ALIGNMENT
        return room.data[start : start + size]

    def _whole(self) -> memoryview:
        if self._room is not None:
            return self._room[: self._size]
        room, end = self._make_room(self._size), 0
        while self._chunks:
            chunk = self._chunks.popleft()
            room[end : end + len(chunk)] = chunk
            end += len(chunk)
        return room
