"""What a store needs of a model's files, whatever their format."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache, cached_property
from typing import ClassVar, Protocol, Self

import numpy as np
from blake3 import blake3

from packwell.errors import InvalidParameter
from packwell.formats import parts as file_parts
from packwell.formats.parts import Span
from packwell.graph.serialization import SerializedGraph
from packwell.lru_cache import LruCache
from packwell.operators import Source

_spans_by_frame: LruCache[dict[str, Span]] = LruCache(8)


class Blobs(Protocol):
    """Holds runs of bytes under their digests."""

    def load(self, digest: str) -> np.ndarray: ...

    def keep(self, source: Source) -> str:
        """Hold a new blob, and return its digest."""


class ModelFiles(ABC):
    """The file that holds a model's graph and weights, as `parts` that are read when needed.

    `parts.py` says how it is cut. Models with one frame can share one import.
    """

    format: ClassVar[str]
    """The name under which a store records the format."""
    _content: bytes | None = None  # the whole file, if it is in memory

    def __init__(self, blobs: Blobs, parts: Sequence[str]) -> None:
        self.blobs, self.parts = blobs, tuple(parts)

    @staticmethod
    @abstractmethod
    def split(content: bytes | memoryview, limited: bool = True) -> list[np.ndarray]:
        """Cut a file into its parts."""

    @abstractmethod
    def import_graph(self, limited: bool, overridden: Collection[str] = ()) -> SerializedGraph:
        """Import and simplify the model. The defaults that are `overridden` become inputs."""

    @abstractmethod
    def named_files(self) -> dict[str, np.ndarray]:
        """Return the bytes of each file that it stands for, by its name in a model's folder."""

    @staticmethod
    def tensor_names(content: memoryview) -> dict[int, str]:
        """Name the tensors that a shared import can replace, by their offsets in the file."""
        return {}

    @classmethod
    def cut(cls, blobs: Blobs, content: bytes, limited: bool = True) -> Self:
        """Cut a file, and keep its parts. Unless `limited`, it may hold any number of tensors."""
        parts = cls.split(content, limited)
        file = cls(blobs, [blobs.keep(Source.of(part)) for part in parts])
        file._content = content
        return file

    @cached_property
    def digest(self) -> str:
        """The file's hash if it is in memory. Otherwise its parts' digests are hashed, unread."""
        hashed = " ".join(self.parts).encode() if self._content is None else self._content
        return blake3(hashed).hexdigest()

    @cached_property
    def frame(self) -> np.ndarray:
        return self._read(self.parts[0])

    @cached_property
    def part_sizes(self) -> list[int]:
        """The sizes that the frame gives to the parts after it."""
        return file_parts.part_sizes(self._spans)

    def content(self) -> bytes:
        """Return the whole file, byte for byte."""
        if self._content is not None:
            return self._content
        return file_parts.join([self.frame, *map(self._part, range(1, len(self.parts)))])

    def in_memory(self, limited: bool) -> Self:
        """Read all the parts, and cut the file again: a client's own cuts are not relied on."""
        return self if self._content is not None else self.cut(self.blobs, self.content(), limited)

    def tensor(self, name: str) -> np.ndarray:
        """Return the bytes of a tensor that the import's records name."""
        span = self._named_spans[name]
        return span.within(self._part(span.part))

    def changed_tensors(self, other_parts: Sequence[str]) -> list[str] | None:
        """Name the tensors in which this file differs from another with the same frame.

        Return None if they also differ in values that have no name.
        """
        own_part = cache(self._part)
        other_part = cache(lambda number: self.blobs.load(other_parts[number]))

        def differs(span: Span) -> bool:
            if self.parts[span.part] == other_parts[span.part]:
                return False
            if span.nbytes == self.part_sizes[span.part - 1]:
                return True
            # Its bundle differs, perhaps only in another tensor.
            ours, theirs = span.within(own_part(span.part)), span.within(other_part(span.part))
            return not np.array_equal(ours, theirs)

        if self.parts == tuple(other_parts):
            return []
        changed = set(filter(differs, self._spans))
        names = [name for name, span in self._named_spans.items() if span in changed]
        return names if len(names) == len(changed) else None

    @cached_property
    def _spans(self) -> list[Span]:
        return file_parts.spans_of(self.frame)

    @cached_property
    def _named_spans(self) -> dict[str, Span]:
        def read_names() -> dict[str, Span]:
            names = self.tensor_names(file_parts.without_values(self.frame))
            return {names[span.offset]: span for span in self._spans if span.offset in names}

        return _spans_by_frame.get(type(self), self.parts[0], read_names)

    def _part(self, number: int) -> np.ndarray:
        part = self._read(self.parts[number])
        if len(part) != self.part_sizes[number - 1]:
            raise InvalidParameter("the parts do not have the sizes that their frame gives")
        return part

    def _read(self, digest: str) -> np.ndarray:
        if digest not in self._repeated:
            return self.blobs.load(digest)
        if (part := self._repeated[digest]) is None:
            part = self._repeated[digest] = self.blobs.load(digest)
        return part

    @cached_property
    def _repeated(self) -> dict[str, np.ndarray | None]:
        """The parts that the file holds more than once, so that each is read only once."""
        return {digest: None for digest, count in Counter(self.parts).items() if count > 1}
