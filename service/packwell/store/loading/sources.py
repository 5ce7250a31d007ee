"""A model's source with its files open, as a request brought it or as the store has it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from blake3 import blake3

from packwell.formats.model_files import ModelFiles
from packwell.formats.onnx.stored_file import OnnxFile
from packwell.formats.peft.files import WEIGHTS
from packwell.formats.table import FORMATS
from packwell.store.blobs import BlobStore, PendingBlobs
from packwell.store.loading.definitions import ModelSource


@dataclass(frozen=True)
class OpenSource:
    """Reads a source's `files` through `blobs`, which holds whatever is not stored yet."""

    source: ModelSource
    files: ModelFiles
    blobs: PendingBlobs

    @classmethod
    def of(cls, source: ModelSource, blobs: PendingBlobs) -> "OpenSource":
        """Open a source by its format. Nothing is read yet."""
        return cls(source, FORMATS[source.format](blobs, source.parts), blobs)

    @classmethod
    def received(cls, stored: BlobStore, cut: Callable[[PendingBlobs], ModelFiles]) -> "OpenSource":
        """Open new files, which `cut` reads into parts."""
        blobs = PendingBlobs(stored)
        files = cut(blobs)
        return cls(ModelSource(files.format, files.parts), files, blobs)

    @classmethod
    def of_onnx(cls, stored: BlobStore, content: bytes) -> "OpenSource":
        """Open a whole ONNX file."""
        return cls.received(stored, partial(OnnxFile.cut, content=content))

    @property
    def digest(self) -> str:
        """The digest that its registration shows."""
        if not (adapter := self.source.adapter):
            return self.files.digest
        weights = self.source.side_files[WEIGHTS]
        return blake3(f"{self.files.digest} {weights} {adapter.options}".encode()).hexdigest()

    def has_bytes_of(self, other: ModelSource) -> bool:
        """Return whether both have the same files, and any adapter the same options."""

        def contents(source: ModelSource) -> tuple[object, ...]:
            return source.parts, source.side_files, source.adapter and source.adapter.options

        return contents(self.source) == contents(other)

    def in_memory(self, limited: bool) -> "OpenSource":
        """Read the files whole, for an import."""
        files = self.files.in_memory(limited)
        return OpenSource(replace(self.source, parts=files.parts), files, self.blobs)
