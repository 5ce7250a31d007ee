"""The client's calls that choose a model's default version, and that fetch its files."""

import tempfile
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Literal

from packwell.client.connection import Connection, Json, path_of, without_none
from packwell.errors import AlreadyExists, NotFound
from packwell.wire import tar


class VersionCalls(Connection):
    """Releases versions, undoes that, and gives them back."""

    def promote(self, name: str, version: int | Literal["latest"] | None) -> Json:
        """Have a version answer the calls that name none, and describe it.

        With "latest" or None, the highest does, also after later pushes.
        """
        body = {"version": None if version == "latest" else version}
        return self._call("PUT", f"{path_of('models', name)}/default", body)

    def rollback(self, name: str) -> Json:
        """Promote the version that answered before the default one did, and describe it."""
        return self._call("POST", f"{path_of('models', name)}/rollback")

    def pull_model(
        self,
        name: str,
        path: str | PathLike[str],
        *,
        version: int | None = None,
        progress: Callable[[int], object] = lambda _: None,
    ) -> Json:
        """Write what was pushed to `path`, as an ONNX file or a folder, whole or not at all.

        Nothing may be there but an empty folder. Return the `version`, the `path` and the `bytes`.
        """
        path = Path(path)
        _check_vacant(path)
        route, query = f"{path_of('models', name)}/files", without_none(version=version)
        beside = path if path.is_dir() else path.parent
        with tempfile.TemporaryDirectory(prefix=".packwell-", dir=beside) as staging:
            received = Path(staging, "model.onnx")
            with received.open("wb") as file:
                headers = self._download(route, query, file, progress)
            if headers["content-type"] == tar.MEDIA_TYPE:
                with received.open("rb") as file:
                    received = Path(staging, "folder")
                    tar.extract(file, received)
            path = _move(received, path)
        nbytes = int(headers["content-length"])
        return {"version": int(headers["packwell-version"]), "path": str(path), "bytes": nbytes}


def _check_vacant(path: Path) -> None:
    is_taken = any(path.iterdir()) if path.is_dir() else path.exists() or path.is_symlink()
    if is_taken:
        raise AlreadyExists(f"{path} exists: name a new file or folder, or an empty folder")
    if not path.absolute().parent.is_dir():
        raise NotFound(f"there is no folder {path.parent}")


def _move(received: Path, path: Path) -> Path:
    """Move a file or a folder to `path`, or into it if that is a folder. Return where it is."""
    if not path.is_dir():
        return received.rename(path)
    if received.is_file():
        return received.rename(path / received.name)
    for member in received.iterdir():
        member.rename(path / member.name)
    return path
