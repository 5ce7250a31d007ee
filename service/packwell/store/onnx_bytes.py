"""Splits the weights out of an ONNX file for the blob store, and joins them back byte for byte.

It walks the protobuf wire format itself: a parser would not give back the same bytes, and a restart
must not wait for one to load.
"""

from collections.abc import Iterable, Iterator

from packwell.graph.onnx.protobuf import delimited_fields

# Smaller tensors stay in the skeleton: a file of their own would cost more than sharing saves.
_MIN_PIECE_BYTES = 4096
_DEEPEST = 100  # messages within one another. The parser refuses more.

# Field numbers from onnx.proto, for the ways down from a model to the values of a tensor.
_FIELDS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {**dict.fromkeys((4, 5, 7, 9, 10, 11), "values"), 13: "external"},
    "external": {1: "key", 2: "value"},
}


def split(content: bytes) -> tuple[memoryview, list[tuple[int, memoryview]]]:
    """Return the file without its large tensors (the skeleton), and each with its offset there."""
    view = memoryview(content)
    skeleton = bytearray()
    pieces = []
    position = 0
    for kind, start, end in _leaves(view, "model", 0, len(view)):
        if kind == "values" and end - start >= _MIN_PIECE_BYTES:
            skeleton += view[position:start]
            pieces.append((len(skeleton), view[start:end]))
            position = end
    return memoryview(skeleton + view[position:]), pieces


def join(skeleton: memoryview, pieces: Iterable[tuple[int, memoryview]]) -> bytes:
    parts = []
    position = 0
    for offset, piece in pieces:
        parts += [skeleton[position:offset], piece]
        position = offset
    return b"".join([*parts, skeleton[position:]])


def external_files(content: bytes) -> list[str]:
    """The locations of the model's external data, as the file writes them."""
    locations = set()
    key = b""
    for kind, start, end in _leaves(memoryview(content), "model", 0, len(content)):
        if kind == "key":
            key = content[start:end]
        elif kind == "value" and key == b"location":
            locations.add(content[start:end].decode(errors="replace"))
    return sorted(locations)


def _leaves(
    view: memoryview, message: str, start: int, end: int, depth: int = 0
) -> Iterator[tuple[str, int, int]]:
    for field in delimited_fields(view, start, end) if depth < _DEEPEST else ():
        kind = _FIELDS[message].get(field.number)
        if kind in _FIELDS:
            yield from _leaves(view, kind, field.start, field.end, depth + 1)
        elif kind:
            yield kind, field.start, field.end
