"""Splits a multipart form (RFC 7578) into its parts, without copying them.

It searches for the boundary, so its time does not depend on what the parts hold.
"""

from typing import NamedTuple

from python_multipart.multipart import parse_options_header

from packwell.errors import InvalidParameter

_MAX_PARTS = 32
_WINDOW_BYTES = 1 << 18  # One search reads this much, while it holds the GIL.
_MAX_HEADER_BYTES = 1 << 12  # This limits each part's headers, and the form's Content-Type.


class Part(NamedTuple):
    """A field of a form. `filename` is empty unless it is a file."""

    name: str
    filename: str
    content: memoryview


def boundary_of(content_type: str) -> bytes:
    """Return the boundary that a form's Content-Type gives."""
    boundary = _options(content_type.encode("latin-1")).get(b"boundary")
    if not boundary:
        raise _unreadable("its Content-Type gives no boundary")
    return boundary


def parts(body: memoryview, boundary: bytes) -> list[Part]:
    """Return the form's parts in order. Their contents are views of `body`."""
    opening = b"--" + boundary
    delimiter = b"\r\n" + opening
    if body[: len(opening)] == opening:  # The first delimiter needs no line break before it.
        start = len(opening)
    else:
        start = _next_delimiter(body, delimiter, 0) + len(delimiter)
    form: list[Part] = []
    while bytes(body[start : start + 2]) != b"--":
        if len(form) == _MAX_PARTS:
            raise _unreadable(f"it has more than {_MAX_PARTS} parts")
        end = _next_delimiter(body, delimiter, start)
        form.append(_part(body, start, end))
        start = end + len(delimiter)
    return form


def _next_delimiter(body: memoryview, delimiter: bytes, start: int) -> int:
    for first in range(start, len(body), _WINDOW_BYTES):
        window = bytes(body[first : first + _WINDOW_BYTES + len(delimiter)])
        if (offset := window.find(delimiter)) >= 0:
            return first + offset
    raise _unreadable("it ends before its last boundary")


def _part(body: memoryview, start: int, end: int) -> Part:
    """Read the headers and the content that lie between two delimiters."""
    beginning = bytes(body[start : min(end, start + _MAX_HEADER_BYTES)])
    head, blank_line, _ = beginning.partition(b"\r\n\r\n")
    if not blank_line:
        raise _unreadable(f"a part's headers do not end within {_MAX_HEADER_BYTES} bytes")
    padding, *lines = head.split(b"\r\n")
    if padding.strip():
        raise _unreadable("a part holds the boundary")
    headers = {name.lower(): value for name, _, value in (line.partition(b":") for line in lines)}
    options = _options(headers.get(b"content-disposition", b"").strip())
    if b"name" not in options:
        raise _unreadable("a part has no Content-Disposition with a name")
    name, filename = (options.get(key, b"").decode("latin-1") for key in (b"name", b"filename"))
    return Part(name, filename, body[start + len(head) + len(blank_line) : end])


def _options(header: bytes) -> dict[bytes, bytes]:
    """Return the parameters that follow a header's value, such as its `name` or `boundary`."""
    if len(header) > _MAX_HEADER_BYTES:
        raise _unreadable(f"a header is longer than {_MAX_HEADER_BYTES} bytes")
    try:
        return parse_options_header(header)[1]
    except ValueError as error:
        raise _unreadable(str(error)[:200]) from None


def _unreadable(reason: str) -> InvalidParameter:
    return InvalidParameter(f"the multipart form cannot be read: {reason}")
