"""Cuts a file into parts that fine-tunes have in common, and joins them back byte for byte.

The first part is the frame: where the tensors' values lie, and then the file without them. So files
that differ only in their weights have one frame. A large tensor is a part; small ones are bundled.
"""

import mmap
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from packwell.errors import InvalidParameter
from packwell.wire import protobuf

MEDIA_TYPE = "application/vnd.packwell.parts"
"""An upload of parts: a manifest's length in 8 bytes, its JSON, and the parts that are sent."""

LARGE_BYTES = 4096  # A smaller tensor in a file of its own would cost more than sharing saves.
_BUNDLE_BYTES = 16384
_WORD = np.dtype("<i8")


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


def cut(content: bytes | memoryview, extents: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """Cut a file whose tensors have these offsets and sizes, which are in order and apart."""
    file = np.frombuffer(content, np.uint8)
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
    """Return the file that `cut` cut into these parts."""
    spans = spans_of(parts[0])
    if part_sizes(spans) != list(map(len, parts[1:])):
        raise InvalidParameter("the parts do not have the sizes that their frame gives")

    def pieces() -> Iterator[memoryview]:
        for (_, gap), span in zip_longest(_gaps(parts[0], spans), spans):
            yield gap.data
            if span:
                yield span.within(parts[span.part]).data

    return protobuf.joined(pieces())


def without_values(frame: np.ndarray) -> memoryview:
    """Return a frame's file with zeros for its tensors' values. The zeros take no memory."""
    file = mmap.mmap(-1, file_size(frame), mmap.MAP_PRIVATE)
    for offset, gap in _gaps(frame, spans_of(frame)):
        file[offset : offset + len(gap)] = gap.data
    return memoryview(file)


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
        if nbytes >= LARGE_BYTES:
            parts += 1
            spans.append(Span(offset, nbytes, parts, 0))
            continue
        if filled >= _BUNDLE_BYTES:
            parts += 1
            bundle, filled = parts, 0
        spans.append(Span(offset, nbytes, bundle, filled))
        filled += nbytes
    return spans
