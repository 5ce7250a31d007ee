"""Joins the files from which a folder's graph is built into one, which a store keeps in parts.

An archive starts with the length of its index, in 8 little-endian bytes. The index is a JSON object
with the size of each file by its name. The files follow in that order, each at a multiple of 64.
"""

import json
from collections.abc import Collection, Mapping
from functools import cached_property, partial

import numpy as np
from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from packwell.errors import InvalidParameter, TooLarge
from packwell.formats.huggingface.folder import Folder, StoredFolder
from packwell.formats.huggingface.importer import FolderImporter
from packwell.formats.huggingface.tensors import float_tensors, floats_of, tensor_extents
from packwell.formats.model_files import ModelFiles
from packwell.formats.parts import cut, without_values
from packwell.graph.serialization import SerializedGraph

_ALIGNMENT = 64
_MOST_INDEX_BYTES = 1 << 16
_MOST_TENSORS = 1 << 13  # This bounds the graph, since each of its layers needs some.
_INDEX = TypeAdapter(dict[str, NonNegativeInt])


class FolderArchive(ModelFiles):
    """The settings and the safetensors of a Hugging Face folder."""

    format = "huggingface"

    @staticmethod
    def split(content: bytes | memoryview, limited: bool = True) -> list[np.ndarray]:
        archive, extents = np.frombuffer(content, np.uint8), list[tuple[int, int]]()
        for name, place in _places(archive).items():
            if name.endswith(".safetensors"):
                own = tensor_extents(name, archive[place])
                extents += ((place.start + offset, nbytes) for offset, nbytes in own)
            if limited and len(extents) > _MOST_TENSORS:
                raise TooLarge(f"the checkpoint holds more than {_MOST_TENSORS:,} tensors")
        return cut(content, extents)

    @staticmethod
    def tensor_names(content: memoryview) -> dict[int, str]:
        return {offset: name for name, (offset, _) in _float_tensors(content).items()}

    def tensor(self, name: str) -> np.ndarray:
        """Return a tensor's bytes as the import reads them."""
        return self.floats(name).view(np.uint8)

    def floats(self, name: str) -> np.ndarray:
        """Return a tensor's values, as a vector."""
        return floats_of(super().tensor(name), self._dtypes[name])

    @cached_property
    def _dtypes(self) -> dict[str, str]:
        found = _float_tensors(without_values(self.frame))
        return {name: dtype for name, (_, dtype) in found.items()}

    def import_graph(self, limited: bool, overridden: Collection[str] = ()) -> SerializedGraph:
        return FolderImporter(self.folder()).graph()

    def named_files(self) -> dict[str, np.ndarray]:
        archive = np.frombuffer(self.content(), np.uint8)
        return {name: archive[place] for name, place in _places(archive).items()}

    def folder(self) -> Folder:
        """Read all of its files."""
        files = self.named_files().items()
        return StoredFolder({name: partial(np.asarray, content) for name, content in files})


def archived(files: Mapping[str, np.ndarray]) -> bytes:
    """Return the archive of these files' bytes."""
    index = json.dumps({name: len(content) for name, content in files.items()}).encode()
    pieces: list[bytes | memoryview] = [len(index).to_bytes(8, "little"), index]
    end = 8 + len(index)
    for content in files.values():
        padding = -end % _ALIGNMENT
        pieces += bytes(padding), content.data
        end += padding + len(content)
    return b"".join(pieces)


def _float_tensors(content: memoryview) -> dict[str, tuple[int, str]]:
    """Return each float tensor's offset in an archive and its type, by its name."""
    archive = np.frombuffer(content, np.uint8)
    return {
        name: (place.start + offset, dtype)
        for file, place in _places(archive).items()
        if file.endswith(".safetensors")
        for name, (offset, dtype) in float_tensors(file, archive[place]).items()
    }


def _places(archive: np.ndarray) -> dict[str, slice]:
    """Return where each file lies in an archive."""
    length = min(int.from_bytes(archive[:8].tobytes(), "little"), _MOST_INDEX_BYTES)
    try:
        sizes = _INDEX.validate_json(archive[8 : 8 + length].tobytes())
    except ValidationError as error:
        raise InvalidParameter("the folder's archive does not start with an index") from error
    places, end = {}, 8 + length
    for name, size in sizes.items():
        start = end + -end % _ALIGNMENT
        end = start + size
        places[name] = slice(start, end)
    if end != len(archive):
        raise InvalidParameter("the folder's archive is not as long as its index says")
    return places
