"""Compresses and decompresses bodies in the gzip and deflate content codings."""

import zlib
from collections.abc import Iterable, Iterator

from packwell.errors import InvalidParameter, UnsupportedParameter
from packwell.wire.documents import brief
from packwell.wire.tensors import Chunk

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_OUTPUT_PIECE = 1 << 20
_INPUT_PIECE = 1 << 16  # zlib copies the input that it has left after each piece.
# Each member's end copies the input that is left, so a run of tiny members is costly.
_MAX_MEMBERS = 1 << 14


class Inflater:
    """Decompresses a body in pieces, so that a caller can stop one that grows past its limit.

    `active` is false for the identity coding, whose data passes through unchanged.
    """

    def __init__(self, coding: str) -> None:
        self._coding = coding.strip().lower().removeprefix("x-") or "identity"
        self.active = self._coding != "identity"
        if self.active and self._coding not in _WINDOW_BITS:
            raise UnsupportedParameter(
                f"Content-Encoding is {brief(coding)}; it must be gzip or deflate"
            )
        self._members = 0
        self._stream: zlib._Decompress | None = None

    def feed(self, data: Chunk | bytearray) -> Iterator[Chunk | bytearray]:
        """Yield what the next bytes of the body decompress to."""
        if not self.active:
            yield data
            return
        for start in range(0, len(data), _INPUT_PIECE):
            yield from self._inflate(bytes(data[start : start + _INPUT_PIECE]))

    def finish(self) -> None:
        """Raise if the body has ended in the middle of a compressed stream."""
        if self._stream is not None and not self._stream.eof:
            raise InvalidParameter(f"the body is not valid {self._coding}: it is cut short")

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        while data:
            if self._stream is None or self._stream.eof:
                self._stream = self._next_member()
            try:
                piece = self._stream.decompress(data, _OUTPUT_PIECE)
                while len(piece) == _OUTPUT_PIECE and not self._stream.eof:
                    yield piece
                    piece = self._stream.decompress(self._stream.unconsumed_tail, _OUTPUT_PIECE)
            except zlib.error as error:
                raise InvalidParameter(f"the body is not valid {self._coding}: {error}") from None
            yield piece
            data = self._stream.unused_data

    def _next_member(self) -> "zlib._Decompress":
        self._members += 1
        if self._members > _MAX_MEMBERS:
            raise InvalidParameter(f"the body has more than {_MAX_MEMBERS} {self._coding} members")
        return zlib.decompressobj(_WINDOW_BITS[self._coding])


def choose_coding(accept_encoding: str) -> str | None:
    """Return the coding for an answer, if the caller asks for one.

    Tensors compress little and slowly. General HTTP libraries offer every coding that they know on
    every request, so only a header that names one coding alone counts as asking.
    """
    coding = accept_encoding.strip().lower()
    return coding if coding in _WINDOW_BITS else None


def compress(chunks: Iterable[Chunk], coding: str) -> bytes:
    """Compress the chunks as one body, at the fastest level."""
    stream = zlib.compressobj(level=1, wbits=_WINDOW_BITS[coding])
    return b"".join([*map(stream.compress, chunks), stream.flush()])
