"""Reads the files of a model's folder by name, and says which one is at fault."""

import json
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from packwell.errors import InvalidParameter, NotFound, TooLarge
from packwell.wire.documents import brief

_MOST_JSON_BYTES = 1 << 24
_LFS_POINTER = b"version https://git-lfs"


class Folder:
    """A model's folder. Names are relative to it, and may not lead out of it.

    Links are followed, since a download cache keeps each file elsewhere.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        if not self.path.is_dir():
            raise NotFound(f"there is no model folder {path}")

    def has(self, name: str) -> bool:
        return self._path(name).is_file()

    def map(self, name: str) -> np.ndarray:
        """Map a file's bytes, which are read only where they are used."""
        path = self._path(name)
        if not path.is_file():
            raise InvalidParameter(f"the model's folder has no file {brief(name)}")
        try:
            if not path.stat().st_size:
                raise InvalidParameter(f"{name} is empty: download or save it again")
            content = np.asarray(np.memmap(path, mode="r"))
        except OSError as error:
            raise InvalidParameter(f"cannot read {name}: {error.strerror}") from error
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

    def _path(self, name: str) -> Path:
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts or not name.isprintable():
            raise InvalidParameter(f"{brief(name)} is no file within the model's folder")
        return self.path / relative
