"""Cuts an ONNX file into parts that fine-tunes have in common, and joins them back byte for byte.

The first part is the frame: where the tensors' values lie, and then the file without them. So files
that differ only in their weights have one frame. A large tensor is a part; small ones are bundled.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from packwell.errors import InvalidParameter
from packwell.wire.protobuf import delimited_fields

MEDIA_TYPE = "application/vnd.packwell.parts"
"""An upload of parts: a manifest's length in 8 bytes, its JSON, and the parts that are sent."""

_LARGE_BYTES = 4096  # A smaller tensor in a file of its own would cost more than sharing saves.
_BUNDLE_BYTES = 16384
_DEEPEST = 100  # messages within one another. The parser refuses more.
_WORD = np.dtype("<i8")

# Field numbers from onnx.proto, for the ways down from a model to the values of a tensor.
_VALUES = (4, 5, 7, 9, 10, 11)
_FIELDS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "initializer"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "initializer": {**dict.fromkeys(_VALUES, "weights"), 13: "external"},
    "tensor": {**dict.fromkeys(_VALUES, "constant"), 13: "external"},
    "external": {1: "key", 2: "value"},
}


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


def split(content: bytes | memoryview) -> list[np.ndarray]:
    view, file = memoryview(content), np.frombuffer(content, np.uint8)
    spans = [
        (start, end - start)
        for kind, start, end in _leaves(view, "model", 0, len(view))
        if (kind == "weights" and end > start)
        or (kind == "constant" and end - start >= _LARGE_BYTES)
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
    count = int.from_bytes(frame[:8].tobytes(), "little")
    if len(frame) < 8 + 16 * count:
        raise InvalidParameter("the first part is not a frame")
    return _holes(frame[8 : 8 + 16 * count].view(_WORD).reshape(-1, 2).tolist())


def part_sizes(holes: Sequence[Hole]) -> list[int]:
    """Of the parts after the frame."""
    return list({hole.part: hole.start + hole.nbytes for hole in holes}.values())


def file_size(frame: np.ndarray) -> int:
    holes = holes_of(frame)
    return len(frame) - 8 - 16 * len(holes) + sum(abs(hole.nbytes) for hole in holes)


def join(parts: Sequence[np.ndarray]) -> bytes:
    holes = holes_of(parts[0])
    if part_sizes(holes) != list(map(len, parts[1:])):
        raise InvalidParameter("the parts do not have the sizes that their frame gives")
    rest, pieces, position = parts[0][8 + 16 * len(holes) :], list[memoryview](), 0
    for hole in holes:
        if hole.nbytes <= 0 or not 0 <= (gap := hole.offset - position) <= len(rest):
            raise InvalidParameter("the first part is not a frame")
        pieces += rest[:gap].data, hole.within(parts[hole.part]).data
        rest, position = rest[gap:], hole.offset + hole.nbytes
    return b"".join([*pieces, rest.data])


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


def _leaves(
    view: memoryview, message: str, start: int, end: int, depth: int = 0
) -> Iterator[tuple[str, int, int]]:
    for field in delimited_fields(view, start, end) if depth < _DEEPEST else ():
        kind = _FIELDS[message].get(field.number)
        if kind in _FIELDS:
            yield from _leaves(view, kind, field.start, field.end, depth + 1)
        elif kind:
            yield kind, field.start, field.end
