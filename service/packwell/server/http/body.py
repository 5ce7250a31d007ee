"""An HTTP request's body: held to its limits as it arrives, then inflated and split."""

import threading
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
_LIGHT_BYTES = 1 << 14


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
    """Collects a body on the event loop. `payload` does the slow part, and may be called again."""

    def __init__(self, headers: Mapping[str, str], settings: Settings) -> None:
        refuse_form(headers)
        self._headers, self._settings = headers, settings
        self._media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        self._json_length = byte_count(headers, JSON_LENGTH_HEADER)
        self._coding = headers.get("content-encoding", "")
        self._is_compressed = bool(self._coding) and Inflater(self._coding).active
        self._declared = byte_count(headers, "content-length") or 0
        self._chunks: list[bytes] = []
        self._joining = threading.Lock()
        self._head = b""
        self.nbytes = 0
        self._check(self._declared)
        # Tensors of known length go straight to where they will be read, and so are held once.
        self._room: memoryview | None = None
        binary = self._json_length is not None or self._is_npy()
        if binary and self._declared > _LIGHT_BYTES and not self._is_compressed:
            self._room = self._make_room(self._declared)

    def add(self, chunk: bytes) -> None:
        if self._room is None:
            self._chunks.append(chunk)
        else:
            self._room[self.nbytes : self.nbytes + len(chunk)] = chunk
        self.nbytes += len(chunk)
        if len(self._head) < len(npy.MAGIC) and not self._is_compressed:
            self._head += chunk[: len(npy.MAGIC)]
        self._check(max(self.nbytes, self._declared))

    @property
    def is_light(self) -> bool:
        """Whether it takes only microseconds to get the JSON, and to parse it."""
        handled = self.nbytes if self._room is None else self._json_length or 0
        return handled <= _LIGHT_BYTES and not self._is_compressed

    def payload(self) -> Payload:
        if self._is_compressed:
            return self._inflated().payload()
        if self._json_length is None and not self._is_npy():
            self._chunks = [document := b"".join(self._chunks)]
            return Payload("document", document, memoryview(b""))
        split = self._json_length or 0
        if split > self.nbytes:
            raise InvalidParameter(
                f"Inference-Header-Content-Length is {split}; the body has only {self.nbytes} bytes"
            )
        whole = self._whole()
        if split:
            return Payload("document", bytes(whole[:split]), whole[split:])
        return Payload("npy" if self._json_length is None else "raw", b"", whole)

    def _is_npy(self) -> bool:
        return self._media_type == npy.MEDIA_TYPE or self._head.startswith(npy.MAGIC)

    def _check(self, size: int) -> None:
        check_size(size, self._settings, "max_request_bytes", "the body")
        # Content-Type is optional, so the first bytes may have to tell JSON from a .npy file.
        known = len(self._head) >= len(npy.MAGIC) or self._media_type == "application/json"
        if self._json_length is not None or (known and not self._is_npy()):
            length = size if self._json_length is None else self._json_length
            check_size(length, self._settings, "max_json_bytes", "the JSON")

    def _inflated(self) -> "Body":
        """It is not kept: a body that waits is counted as it came."""
        plain = {**self._headers, "content-encoding": "", "content-length": "0"}
        body, inflater = Body(plain, self._settings), Inflater(self._coding)
        for chunk in self._chunks:
            for piece in inflater.feed(chunk):
                body.add(piece)
        inflater.finish()
        return body

    def _make_room(self, size: int) -> memoryview:
        room = np.empty(size + _ALIGNMENT, np.uint8)
        start = -(room.ctypes.data + (self._json_length or 0)) % _ALIGNMENT
        return room.data[start : start + size]

    def _whole(self) -> memoryview:
        with self._joining:
            if self._room is None:
                room, end = self._make_room(self.nbytes), self.nbytes
                while self._chunks:  # Each is freed as it is copied.
                    chunk = self._chunks.pop()
                    room[end - len(chunk) : end] = chunk
                    end -= len(chunk)
                self._room = room
        return self._room[: self.nbytes]
