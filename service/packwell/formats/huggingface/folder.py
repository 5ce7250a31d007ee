"""Reads the files of a model's folder by name, and says which one is at fault."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, NotFound, TooLarge
from packwell.wire.documents import brief

_MOST_JSON_BYTES = 1 << 24
_LFS_POINTER = b"version https://git-lfs"


class Folder(ABC):
    """The files of a model, by their names within its folder."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Return whether there is a file of this name."""

    @abstractmethod
    def _read(self, name: str) -> np.ndarray: ...

    def map(self, name: str) -> np.ndarray:
        """Return a file's bytes. Those on disk are read only where they are used."""
        if not self.has(name):
            raise InvalidParameter(f"the model's folder has no file {name!r:.300}")
        content = self._read(name)
        if not len(content):
            raise InvalidParameter(f"{name} is empty: download or save it again")
        if content[: len(_LFS_POINTER)].tobytes() == _LFS_POINTER:
            raise InvalidParameter(f"{name} is a Git LFS pointer: run `git lfs pull`")
        return content

    def json(self, name: str) -> Any:
        """Parse a file of settings."""
        content = self.map(name)
        if len(content) > _MOST_JSON_BYTES:
            raise TooLarge(f"{name} is past the limit of {_MOST_JSON_BYTES} bytes")
        try:
            return json.loads(content.tobytes())
        except (RecursionError, ValueError) as error:
            raise InvalidParameter(f"{name} is not JSON: {error}") from error

    def settings(self, name: str) -> dict[str, Any]:
        """Parse a file that holds an object. A file that is absent holds an empty one."""
        settings = self.json(name) if self.has(name) else {}
        if not isinstance(settings, dict):
            raise InvalidParameter(f"{name} must hold a JSON object")
        return settings


class StoredFolder(Folder):
    """A folder whose files are read by a function for each."""

    def __init__(self, readers: Mapping[str, Callable[[], np.ndarray]]) -> None:
        self._readers = readers

    def has(self, name: str) -> bool:
        return name in self._readers

    def _read(self, name: str) -> np.ndarray:
        return self._readers[name]()


class LayeredFolder(Folder):
    """The files of one folder, and those of another under the names that the first lacks."""

    def __init__(self, top: Folder, bottom: Folder) -> None:
        self._top, self._bottom = top, bottom

    def has(self, name: str) -> bool:
        return self._top.has(name) or self._bottom.has(name)

    def _read(self, name: str) -> np.ndarray:
        return (self._top if self._top.has(name) else self._bottom).map(name)


class LocalFolder(Folder):
    """A folder on disk. Names may not lead out of it, but links may, as in a download cache."""

    def __init__(self, path: str | PathLike[str], repository: str = "") -> None:
        self.path = Path(path)
        self.repository = repository
        """Its name on the Hub, if it was downloaded from there."""
        if not self.path.is_dir():
            raise NotFound(f"there is no model folder {path}")

    def __fspath__(self) -> str:
        """Let it stand for its source, so that a download is looked up only once."""
        return str(self.path)

    def has(self, name: str) -> bool:
        return self._path(name).is_file()

    def _read(self, name: str) -> np.ndarray:
        path = self._path(name)
        try:
            is_empty = not path.stat().st_size  # It could not be mapped.
            return np.empty(0, np.uint8) if is_empty else np.asarray(np.memmap(path, mode="r"))
        except OSError as error:
            raise InvalidParameter(f"cannot read {name}: {error.strerror}") from error

    def _path(self, name: str) -> Path:
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts or not name.isprintable():
            raise InvalidParameter(f"{brief(name)} is no file within the model's folder")
        return self.path / relative
