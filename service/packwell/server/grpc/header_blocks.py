"""Reads and writes the blocks of HTTP/2's headers, within a limit on their size."""

from collections.abc import Iterable

import hpack

Header = tuple[str, str]

MOST_HEADER_BYTES = 1 << 14
NO_TABLE = b"\x20"
"""This starts the first block that we send, and says that we use no dynamic table."""
_ENTRY_BYTES = 32  # what the protocol adds to the size of each header
# Up to this, a block is decoded whole, so that only its own call fails and the connection goes on.
_MOST_DECODED_BYTES = 4 * MOST_HEADER_BYTES

_encoder = hpack.Encoder()  # It keeps no state, since none of our headers is indexed.


class HeaderError(Exception):
    """A block cannot be decoded. The table is then out of step, so the connection must end."""


class Decoder:
    """Decodes the header blocks of one connection, in their order."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(_MOST_DECODED_BYTES)

    def decode(self, block: bytes) -> dict[str, str] | None:
        """Return the headers, or None if they are past `MOST_HEADER_BYTES`."""
        try:
            headers = list(self._decoder.decode(block, raw=True))
        except hpack.HPACKError as error:
            raise HeaderError(f"the headers cannot be decoded: {type(error).__name__}") from None
        size = sum(len(name) + len(value) + _ENTRY_BYTES for name, value in headers)
        if size > MOST_HEADER_BYTES:
            return None
        return {name.decode("latin-1"): value.decode("latin-1") for name, value in headers}


def encode(headers: Iterable[Header]) -> bytes:
    """Write each header as a literal that no table keeps."""
    literals = [
        hpack.NeverIndexedHeaderTuple(name.encode(), value.encode("latin-1"))
        for name, value in headers
    ]
    return _encoder.encode(literals, huffman=False)
