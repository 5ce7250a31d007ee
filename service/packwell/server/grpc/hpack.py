"""HPACK (RFC 7541), the compression of HTTP/2's headers. Ours are sent plain."""

from collections import deque
from collections.abc import Iterable

Header = tuple[str, str]

MOST_HEADER_BYTES = 1 << 14
NO_TABLE = b"\x20"
"""Starts the first block that we send, and says that we use no dynamic table."""
_TABLE_BYTES = 4096  # the protocol's default
_ENTRY_BYTES = 32  # what the protocol adds to the size of each header

# Appendix A.
_STATIC_ENTRIES = """
    :authority :method=GET :method=POST :path=/ :path=/index.html :scheme=http :scheme=https
    :status=200 :status=204 :status=206 :status=304 :status=400 :status=404 :status=500
    accept-charset accept-encoding=gzip,+deflate accept-language accept-ranges accept
    access-control-allow-origin age allow authorization cache-control content-disposition
    content-encoding content-language content-length content-location content-range content-type
    cookie date etag expect expires from host if-match if-modified-since if-none-match if-range
    if-unmodified-since last-modified link location max-forwards proxy-authenticate
    proxy-authorization range referer refresh retry-after server set-cookie
    strict-transport-security transfer-encoding user-agent vary via www-authenticate"""
_STATIC_TABLE = [
    (name, value.replace("+", " "))
    for name, _, value in (entry.partition("=") for entry in _STATIC_ENTRIES.split())
]

# Appendix B's code is canonical, so the symbols of each length, in their order, define it.
_SYMBOLS_BY_LENGTH = {
    5: b"012aceiost",
    6: b" %-./3456789=A_bdfghlmnpru",
    7: b":BCDEFGHIJKLMNOPQRSTUVWYjkqvwxyz",
    8: b"&*,;XZ",
    10: b'!"()?',
    11: b"'+|",
    12: b"#>",
    13: b"\0$@[]~",
    14: b"^}",
    15: b"<`{",
    19: bytes.fromhex("5cc3d0"),
    20: bytes.fromhex("808283a2b8c2e0e2"),
    21: bytes.fromhex("99a1a7acb0b1b3d1d8d9e3e5e6"),
    22: bytes.fromhex("8184858688929a9ca0a3a4a9aaadb2b5b9babbbdbec4c6e4e8e9"),
    23: bytes.fromhex("0187898a8b8c8d8f93959697989b9d9ea5a6a8aeafb4b6b7bcbfc5e7ef"),
    24: bytes.fromhex("098e9091949fabced7e1eced"),
    25: bytes.fromhex("c7cfeaeb"),
    26: bytes.fromhex("c0c1c8c9cacdd2d5dadbeef0f2f3ff"),
    27: bytes.fromhex("cbccd3d4d6dddedff1f4f5f6f7f8fafbfcfdfe"),
    28: bytes.fromhex("020304050607080b0c0e0f1011121314151718191a1b1c1d1e1f7fdcf9"),
    30: b"\n\r\x16",
}


class HeaderError(Exception):
    """A block cannot be decoded. The table is then out of step, so the connection must end."""


class Decoder:
    """Decodes the header blocks of one connection, in their order."""

    def __init__(self) -> None:
        self._table: deque[Header] = deque()
        self._size, self._capacity = 0, _TABLE_BYTES

    def decode(self, block: bytes) -> dict[str, str] | None:
        """Return the headers, or None if they are past `MOST_HEADER_BYTES`."""
        headers, size, position = dict[str, str](), 0, 0
        try:
            while position < len(block):
                first = block[position]
                if first & 0x80:
                    index, position = _integer(block, position, 7)
                    name, value = self._entry(index)
                elif first & 0x60 == 0x20:
                    self._capacity, position = _integer(block, position, 5)
                    if size or self._capacity > _TABLE_BYTES:
                        raise HeaderError("the table's new size is late or too large")
                    self._evict()
                    continue
                else:
                    name, value, position = self._literal(block, position, bool(first & 0x40))
                size += len(name) + len(value) + _ENTRY_BYTES
                if size <= MOST_HEADER_BYTES:
                    headers[name] = value
        except IndexError:
            raise HeaderError("a header is cut short, or is not in the table") from None
        return headers if size <= MOST_HEADER_BYTES else None

    def _entry(self, index: int) -> Header:
        if not index:
            raise HeaderError("no header has the index 0")
        if index <= len(_STATIC_TABLE):
            return _STATIC_TABLE[index - 1]
        return self._table[index - len(_STATIC_TABLE) - 1]

    def _literal(self, block: bytes, position: int, is_kept: bool) -> tuple[str, str, int]:
        index, position = _integer(block, position, 6 if is_kept else 4)
        if index:
            name = self._entry(index)[0]
        else:
            name, position = _string(block, position)
        value, position = _string(block, position)
        if is_kept:
            self._table.appendleft((name, value))
            self._size += len(name) + len(value) + _ENTRY_BYTES
            self._evict()
        return name, value, position

    def _evict(self) -> None:
        while self._size > self._capacity:
            name, value = self._table.pop()
            self._size -= len(name) + len(value) + _ENTRY_BYTES


def encode(headers: Iterable[Header]) -> bytes:
    """Write each header as a literal that no table keeps."""
    return b"".join([b"\0%b%b" % (_plain(name), _plain(value)) for name, value in headers])


def _plain(text: str) -> bytes:
    data = text.encode("latin-1")
    if len(data) < 0x7F:
        return b"%c%b" % (len(data), data)
    length, rest = bytearray(b"\x7f"), len(data) - 0x7F
    while rest >= 0x80:
        length.append(rest & 0x7F | 0x80)
        rest >>= 7
    return b"%b%c%b" % (bytes(length), rest, data)


def _integer(block: bytes, position: int, prefix_bits: int) -> tuple[int, int]:
    """Return the integer that starts in the low bits of this byte, and the position after it."""
    largest = (1 << prefix_bits) - 1
    value = block[position] & largest
    if value < largest:
        return value, position + 1
    for shift in range(0, 35, 7):
        position += 1
        value += (block[position] & 0x7F) << shift
        if block[position] < 0x80:
            return value, position + 1
    raise HeaderError("an integer is too long")


def _string(block: bytes, position: int) -> tuple[str, int]:
    length, start = _integer(block, position, 7)
    if start + length > len(block):
        raise HeaderError("a string is cut short")
    data = block[start : start + length]
    text = _huffman_decoded(data) if block[position] & 0x80 else data.decode("latin-1")
    return text, start + length


def _huffman_codes() -> dict[str, str]:
    """Return each character by its code, which is written in binary digits."""
    codes, code, previous = {}, 0, 0
    for length, symbols in _SYMBOLS_BY_LENGTH.items():
        code <<= length - previous
        for symbol in symbols:
            codes[f"{code:0{length}b}"] = chr(symbol)
            code += 1
        previous = length
    return codes


_HUFFMAN_CODES = _huffman_codes()


def _huffman_decoded(data: bytes) -> str:
    bits, position, characters = f"{int.from_bytes(data):0{8 * len(data)}b}" if data else "", 0, []
    while True:
        for length in _SYMBOLS_BY_LENGTH:
            code = bits[position : position + length]
            if len(code) == length and (character := _HUFFMAN_CODES.get(code)):
                characters.append(character)
                position += length
                break
        else:
            break
    if len(bits) - position > 7 or "0" in bits[position:]:
        raise HeaderError("a Huffman string has bad padding")
    return "".join(characters)
