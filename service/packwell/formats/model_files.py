"""What a store needs of a model's files, whatever their format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import ClassVar, Protocol, Self

import numpy as np

from packwell.graph.serialization import SerializedGraph
from packwell.operators import Source


class Blobs(Protocol):
    """Holds runs of bytes under their digests."""

    def load(self, digest: str) -> np.ndarray: ...

    def keep(self, source: Source) -> str:
        """Hold a new blob, and return its digest."""


class ModelFiles(ABC):
    """The files that hold a model's graph and weights, cut into `parts` that are named by digest.

    The first part is the frame, which holds all but the values of the tensors. So models that
    differ only in their weights have one frame, and can share one import.
    """

    format: ClassVar[str]
    """The name under which a store records the format."""

    def __init__(self, blobs: Blobs, parts: Sequence[str]) -> None:
        self.blobs, self.parts = blobs, tuple(parts)

    @property
    @abstractmethod
    def digest(self) -> str:
        """The digest that a registration shows for these files."""

    @abstractmethod
    def in_memory(self, limited: bool) -> Self:
        """Read all the parts, and cut the files again: a client's own cuts are not relied on."""

    @abstractmethod
    def import_graph(self, limited: bool, overridden: Collection[str] = ()) -> SerializedGraph:
        """Import and simplify the model. The defaults that are `overridden` become inputs."""

    @abstractmethod
    def tensor(self, name: str) -> np.ndarray:
        """Return the bytes of a tensor that the import's records name."""

    @abstractmethod
    def changed_tensors(self, other_parts: Sequence[str]) -> list[str] | None:
        """Name the tensors in which these files differ from others with the same frame.

        Return None if they also differ in values that have no name.
        """
