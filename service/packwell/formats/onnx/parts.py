"""Cuts an ONNX file into parts that fine-tunes have in common, and joins them back byte for byte.

The first part is the frame: where the tensors' values lie, and then the file without them. So files
that differ only in their weights have one frame. A large tensor is a part; small ones are bundled.
"""

import mmap
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from packwell.errors import InvalidParameter
from packwell.wire import protobuf

MEDIA_TYPE = "application/vnd.packwell.parts"
"""An upload of parts: a manifest's length in 8 bytes, its JSON, and the parts that are sent."""

MOST_TENSORS = 200_000
LIMITS = {
    "field": 4_000_000,
    "message": 1_000_000,
    "node": 200_000,
    "declared tensor": 250_000,
    "tensor": MOST_TENSORS,
    "initializer": MOST_TENSORS,
    "weight list": MOST_TENSORS,
    "constant list": MOST_TENSORS,
}
"""The most that an ONNX file may hold, whatever its size: a few bytes of gzip can hold millions."""

_LARGE_BYTES = 4096  # A smaller tensor in a file of its own would cost more than sharing saves.
_BUNDLE_BYTES = 16384
_WORD = np.dtype("<i8")

# Field numbers from onnx.proto, for the ways down from a model to the values of a tensor.
_VALUES = (4, 5, 7, 9, 10, 11)
_FIELDS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "initializer"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "initializer": dict.fromkeys(_VALUES, "weight list"),
    "tensor": dict.fromkeys(_VALUES, "constant list"),
}
TO_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "initializer"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
"""The ways down to every tensor that an import can read."""
_TO_EXTERNAL_DATA = TO_TENSORS | {
    "initializer": {13: "entry"},
    "tensor": {13: "entry"},
    "entry": {1: "key", 2: "value"},
}
_TO_INITIALIZERS = {"model": {7: "graph"}, "graph": {5: "initializer"}}
_NAME, _RAW_DATA = 8, 9
_LONGEST_PATH = 4096


class Span(NamedTuple):
    """Says where a tensor's values lie: at `offset` in the file, and at `start` in a `part`."""

    offset: int
    nbytes: int
    part: int
    start: int

    def within(self, part: np.ndarray) -> np.ndarray:
        """View the tensor's bytes in its part."""
        return part[self.start : self.start + self.nbytes]


def digest_of(part: np.ndarray) -> str:
    """Return the name under which a store keeps these bytes."""
    return blake3(f"uint8[{len(part)}]".encode()).update(part.data).hexdigest()


def split(content: bytes | memoryview, limited: bool = True) -> list[np.ndarray]:
    """Cut any bytes into parts. If `limited`, refuse a file that is plainly past the `LIMITS`."""
    view, file = memoryview(content), np.frombuffer(content, np.uint8)
    extents = [
        (start, end - start)
        for kind, start, end in protobuf.leaves(view, _FIELDS, "model", LIMITS if limited else {})
        if (kind == "weight list" and end > start)
        or (kind == "constant list" and end - start >= _LARGE_BYTES)
    ]
    header = np.array([len(extents), *(n for span in extents for n in span)], _WORD).view(np.uint8)
    pieces: list[list[np.ndarray]] = [[header]]
    position = 0
    for offset, nbytes, part, _ in _assign_parts(extents):
        if part == len(pieces):
            pieces.append([])
        pieces[0].append(file[position:offset])
        position = offset + nbytes
        pieces[part].append(file[offset:position])
    pieces[0].append(file[position:])
    return [part[0] if len(part) == 1 else np.concatenate(part) for part in pieces]


def spans_of(frame: np.ndarray) -> list[Span]:
    """Read a frame's spans. They are in order and apart, and lie within the file."""
    extents = _extents(frame).tolist()
    position, rest = 0, len(_rest(frame))
    for offset, nbytes in extents:
        rest -= offset - position
        if offset < position or nbytes <= 0 or rest < 0:
            raise InvalidParameter("the first part is not a frame")
        position = offset + nbytes
    return _assign_parts(extents)


def span_count(frame: np.ndarray) -> int:
    """Count a frame's spans without building them."""
    return len(_extents(frame))


def part_sizes(spans: Sequence[Span]) -> list[int]:
    """Return the sizes of the parts that follow the frame."""
    return list({span.part: span.start + span.nbytes for span in spans}.values())


def file_size(frame: np.ndarray) -> int:
    """Return the size of the whole file that a frame describes."""
    return len(_rest(frame)) + sum(map(abs, _extents(frame)[:, 1].tolist()))


def join(parts: Sequence[np.ndarray]) -> bytes:
    """Return the file that `split` cut into these parts."""
    spans = spans_of(parts[0])
    if part_sizes(spans) != list(map(len, parts[1:])):
        raise InvalidParameter("the parts do not have the sizes that their frame gives")

    def pieces() -> Iterator[memoryview]:
        for (_, gap), span in zip_longest(_gaps(parts[0], spans), spans):
            yield gap.data
            if span:
                yield span.within(parts[span.part]).data

    return protobuf.joined(pieces())


def tensor_names(content: memoryview) -> dict[int, str]:
    """Name the raw values of the main graph's initializers, by their offsets in the file.

    Only the frame's bytes are read. An ambiguous name, which no sound file has, is left out.
    """
    names = {}
    for kind, start, end in protobuf.leaves(content, _TO_INITIALIZERS, "model", {}):
        if kind == "initializer":
            fields = {
                field.number: field for field in protobuf.delimited_fields(content, start, end)
            }
            if (name := fields.get(_NAME)) and (values := fields.get(_RAW_DATA)):
                names[values.start] = str(content[name.start : name.end], "utf-8", "replace")
    counts = Counter(names.values())
    return {offset: name for offset, name in names.items() if counts[name] == 1}


def without_values(frame: np.ndarray) -> memoryview:
    """Return a frame's file with zeros for its tensors' values. The zeros take no memory."""
    file = mmap.mmap(-1, file_size(frame), mmap.MAP_PRIVATE)
    for offset, gap in _gaps(frame, spans_of(frame)):
        file[offset : offset + len(gap)] = gap.data
    return memoryview(file)


def external_files(content: bytes | memoryview) -> list[str]:
    """Return the locations of the model's external data, as the file writes them."""
    locations = set()
    key = b""
    for kind, start, end in protobuf.leaves(
        memoryview(content), _TO_EXTERNAL_DATA, "model", LIMITS
    ):
        text = bytes(content[start : min(end, start + _LONGEST_PATH)])
        if kind == "key":
            key = text
        elif kind == "value" and key == b"location":
            locations.add(text.decode(errors="replace"))
    return sorted(locations)


def _extents(frame: np.ndarray) -> np.ndarray:
    """View the offset and the size of each of a frame's spans."""
    count = int.from_bytes(frame[:8].tobytes(), "little")
    if len(frame) < 8 + 16 * count:
        raise InvalidParameter("the first part is not a frame")
    return frame[8 : 8 + 16 * count].view(_WORD).reshape(-1, 2)


def _rest(frame: np.ndarray) -> np.ndarray:
    """View the file without its spans."""
    return frame[8 + 16 * span_count(frame) :]


def _gaps(frame: np.ndarray, spans: Sequence[Span]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the offset and the bytes of what comes before each span, and after the last."""
    rest, position = _rest(frame), 0
    for span in spans:
        length = span.offset - position
        yield position, rest[:length]
        rest, position = rest[length:], span.offset + span.nbytes
    yield position, rest


def _assign_parts(extents: Sequence[Sequence[int]]) -> list[Span]:
    """Give each large tensor a part of its own, and fill bundles with the small ones."""
    spans = []
    parts = bundle = 0
    filled = _BUNDLE_BYTES
    for offset, nbytes in extents:
        if nbytes >= _LARGE_BYTES:
            parts += 1
            spans.append(Span(offset, nbytes, parts, 0))
            continue
        if filled >= _BUNDLE_BYTES:
            parts += 1
            bundle, filled = parts, 0
        spans.append(Span(offset, nbytes, bundle, filled))
        filled += nbytes
    return spans
