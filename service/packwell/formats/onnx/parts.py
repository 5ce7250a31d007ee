"""Cuts an ONNX file into parts that fine-tunes have in common, and joins them back byte for byte.

The first part is the frame: where the tensors' values lie, and then the file without them. So files
that differ only in their weights have one frame. A large tensor is a part; small ones are bundled.
"""

from collections.abc import Iterator, Sequence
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
_LONGEST_PATH = 4096


class Hole(NamedTuple):
    """A tensor's values: where they lie in the file, and in which part after the frame."""

    offset: int
    nbytes: int
    part: int
    start: int

    def within(self, part: np.ndarray) -> np.ndarray:
        return part[self.start : self.start + self.nbytes]


def digest_of(part: np.ndarray) -> str:
    """The name of these bytes in a store."""
    return blake3(f"uint8[{len(part)}]".encode()).update(part.data).hexdigest()


def split(content: bytes | memoryview, limited: bool = True) -> list[np.ndarray]:
    """Cut any bytes into parts. If `limited`, refuse a file that is plainly past the `LIMITS`."""
    view, file = memoryview(content), np.frombuffer(content, np.uint8)
    spans = [
        (start, end - start)
        for kind, start, end in protobuf.leaves(view, _FIELDS, "model", LIMITS if limited else {})
        if (kind == "weight list" and end > start)
        or (kind == "constant list" and end - start >= _LARGE_BYTES)
    ]
    header = np.array([len(spans), *(n for span in spans for n in span)], _WORD).view(np.uint8)
    pieces: list[list[np.ndarray]] = [[header]]
    position = 0
    for offset, nbytes, part, _ in _holes(spans):
        pieces += [[]] * (part == len(pieces))
        pieces[0].append(file[position:offset])
        pieces[part].append(file[offset : (position := offset + nbytes)])
    pieces[0].append(file[position:])
    return [own[0] if len(own) == 1 else np.concatenate(own) for own in pieces]


def holes_of(frame: np.ndarray) -> list[Hole]:
    """Read a frame's holes. They are in order and apart, and lie within the file."""
    spans, position, rest = _spans(frame).tolist(), 0, len(_rest(frame))
    for offset, nbytes in spans:
        rest -= offset - position
        if offset < position or nbytes <= 0 or rest < 0:
            raise InvalidParameter("the first part is not a frame")
        position = offset + nbytes
    return _holes(spans)


def hole_count(frame: np.ndarray) -> int:
    return len(_spans(frame))


def part_sizes(holes: Sequence[Hole]) -> list[int]:
    """Of the parts after the frame."""
    return list({hole.part: hole.start + hole.nbytes for hole in holes}.values())


def file_size(frame: np.ndarray) -> int:
    return len(_rest(frame)) + sum(map(abs, _spans(frame)[:, 1].tolist()))


def join(parts: Sequence[np.ndarray]) -> bytes:
    holes = holes_of(parts[0])
    if part_sizes(holes) != list(map(len, parts[1:])):
        raise InvalidParameter("the parts do not have the sizes that their frame gives")

    def pieces() -> Iterator[memoryview]:
        rest, position = _rest(parts[0]), 0
        for hole in holes:
            gap = hole.offset - position
            yield rest[:gap].data
            yield hole.within(parts[hole.part]).data
            rest, position = rest[gap:], hole.offset + hole.nbytes
        yield rest.data

    return protobuf.joined(pieces())


def external_files(content: bytes) -> list[str]:
    """The locations of the model's external data, as the file writes them."""
    locations = set()
    key = b""
    for kind, start, end in protobuf.leaves(
        memoryview(content), _TO_EXTERNAL_DATA, "model", LIMITS
    ):
        text = content[start : min(end, start + _LONGEST_PATH)]
        if kind == "key":
            key = text
        elif kind == "value" and key == b"location":
            locations.add(text.decode(errors="replace"))
    return sorted(locations)


def _spans(frame: np.ndarray) -> np.ndarray:
    """View the offset and the size of each of a frame's holes."""
    count = int.from_bytes(frame[:8].tobytes(), "little")
    if len(frame) < 8 + 16 * count:
        raise InvalidParameter("the first part is not a frame")
    return frame[8 : 8 + 16 * count].view(_WORD).reshape(-1, 2)


def _rest(frame: np.ndarray) -> np.ndarray:
    """View the file without its holes."""
    return frame[8 + 16 * hole_count(frame) :]


def _holes(spans: Sequence[Sequence[int]]) -> list[Hole]:
    holes, parts, bundle, filled = [], 0, 0, _BUNDLE_BYTES
    for offset, nbytes in spans:
        if nbytes >= _LARGE_BYTES:
            holes.append(Hole(offset, nbytes, parts := parts + 1, 0))
            continue
        if filled >= _BUNDLE_BYTES:
            bundle, filled = (parts := parts + 1), 0
        holes.append(Hole(offset, nbytes, bundle, filled))
        filled += nbytes
    return holes
