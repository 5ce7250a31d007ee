"""A model's source with its files open, as a request brought it or as the store has it."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from blake3 import blake3

from packwell.formats.contents import ModelContents
from packwell.formats.huggingface.archive import FolderArchive
from packwell.formats.huggingface.folder import Folder, LayeredFolder, StoredFolder
from packwell.formats.huggingface.importer import FolderImporter
from packwell.formats.huggingface.records import ADAPTERS_OWN
from packwell.formats.model_files import ModelFiles
from packwell.formats.onnx.stored_file import OnnxFile
from packwell.formats.peft.adapter import Adapter
from packwell.formats.peft.beside import LABELS
from packwell.formats.peft.files import WEIGHTS
from packwell.formats.table import FORMATS
from packwell.graph.serialization import SerializedGraph
from packwell.models.precision import Precision
from packwell.store.blobs import BlobStore, PendingBlobs
from packwell.store.loading.definitions import ModelSource

ADAPTER_LABELS = f"adapter/{LABELS}"
"""The side file that may name an adapter's labels."""


def has_folder(source: ModelSource) -> bool:
    """Return whether a model came with the settings of a Hugging Face folder."""
    return bool(source.side_files.keys() - {WEIGHTS})


def has_adapted_graph(source: ModelSource) -> bool:
    """Return whether its graph depends on its adapter, which may bring a head of its own."""
    return source.adapter is not None and source.format == FolderArchive.format


def read_adapter(source: ModelSource, blobs: PendingBlobs) -> Adapter:
    """Parse the adapter that a source has."""
    assert source.adapter
    options, ignored = source.adapter.options, source.adapter.ignore_modules
    weights = blobs.load(source.side_files[WEIGHTS]).tobytes()
    return Adapter.parse(options, weights, ignored, is_plain=not has_adapted_graph(source))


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
    def of_contents(cls, stored: BlobStore, contents: ModelContents) -> "OpenSource":
        """Open new files, which are whole in memory."""
        blobs = PendingBlobs(stored)
        files = FORMATS[contents.format].cut(blobs, contents.content)
        side_files = {name: blobs.keep_bytes(own) for name, own in contents.side_files.items()}
        source = ModelSource(files.format, files.parts, side_files, None, contents.repository)
        return cls(source, files, blobs)

    @classmethod
    def of_onnx(cls, stored: BlobStore, content: bytes) -> "OpenSource":
        """Open a whole ONNX file."""
        return cls.of_contents(stored, ModelContents(OnnxFile.format, content, {}, ""))

    @property
    def digest(self) -> str:
        """The digest that its registration shows."""
        source, digests = self.source, [self.files.digest]
        if source.adapter:
            digests += source.side_files[WEIGHTS], str(source.adapter.options)
        if has_folder(source):
            digests.append(str(sorted(source.side_files.items())))
        if source.precision:
            digests.append(source.precision)
        return blake3(" ".join(digests).encode()).hexdigest() if digests[1:] else digests[0]

    @property
    def folder(self) -> Folder:
        """Its side files."""
        files = self.source.side_files.items()
        return StoredFolder({name: partial(self.blobs.load, digest) for name, digest in files})

    @property
    def beside_adapter(self) -> dict[str, Any] | None:
        """The settings that came with its adapter, or None if it has no adapter."""
        return self.folder.settings(ADAPTER_LABELS) if self.source.adapter else None

    @cached_property
    def folder_importer(self) -> FolderImporter:
        """The importer of a folder's side files, under any adapter. It builds no graph."""
        return self._importer(self.folder)

    def tensor(self, name: str) -> np.ndarray:
        """Return the bytes of a tensor that the import's records name."""
        is_adapters = has_adapted_graph(self.source) and name.startswith(ADAPTERS_OWN)
        return self.folder_importer.own_tensor(name) if is_adapters else self.files.tensor(name)

    def import_graph(self, limited: bool) -> SerializedGraph:
        """Import and simplify the model."""
        if has_adapted_graph(self.source):
            return self._whole_importer().graph()
        return self.files.import_graph(limited)

    def import_template(self) -> SerializedGraph | None:
        """Import a folder for all adapters that are like this one, if that can be done."""
        return self._whole_importer().template()

    def _whole_importer(self) -> FolderImporter:
        assert isinstance(self.files, FolderArchive)
        return self._importer(LayeredFolder(self.folder, self.files.folder()))

    def _importer(self, folder: Folder) -> FolderImporter:
        files = self.files  # A cycle through `self` would keep the adapter in memory.

        def read_base(name: str, shape: tuple[int, ...]) -> np.ndarray:
            assert isinstance(files, FolderArchive)
            return np.asarray(files.floats(name), np.float32).reshape(shape)

        adapter = read_adapter(self.source, self.blobs) if self.source.adapter else None
        return FolderImporter(folder, adapter, self.beside_adapter or {}, read_base)

    def with_precision(self, precision: Precision | None) -> "OpenSource":
        return replace(self, source=replace(self.source, precision=precision))

    def is_same_model(self, other: ModelSource) -> bool:
        """Return whether both have the same files and precision, and any adapter's options."""

        def contents(source: ModelSource) -> tuple[object, ...]:
            options = source.adapter and source.adapter.options
            return source.parts, source.side_files, source.precision, options

        return contents(self.source) == contents(other)

    def in_memory(self, limited: bool) -> "OpenSource":
        """Read the files whole, for an import."""
        files = self.files.in_memory(limited)
        return OpenSource(replace(self.source, parts=files.parts), files, self.blobs)
