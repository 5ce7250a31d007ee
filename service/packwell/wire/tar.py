"""Writes a model's folder as a tar archive, and reads one that a server or a client has sent."""

import errno
import os
import tarfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import IO, cast

import numpy as np

from packwell.errors import InvalidParameter, InvalidState, TooLarge
from packwell.wire.documents import brief
from packwell.wire.tensors import Chunk

MEDIA_TYPE = "application/x-tar"

_MOST_HEADER_BYTES = 1 << 21  # for over a thousand files
_LONGEST_HEADER_BYTES = 1 << 11
_MOST_LEVELS = 32
_COPIED_BYTES = 1 << 22


def archive(files: Mapping[str, np.ndarray]) -> list[Chunk]:
    """Return the chunks of an archive, which view the files' bytes and do not copy them."""
    chunks: list[Chunk] = []
    for name, content in sorted(files.items()):
        member = tarfile.TarInfo(_checked_name(name))
        member.size = len(content)
        chunks += member.tobuf(), content.data, bytes(-len(content) % tarfile.BLOCKSIZE)
    return [*filter(len, chunks), bytes(2 * tarfile.BLOCKSIZE)]


def extract(file: IO[bytes], folder: Path) -> None:
    """Write the files of a pulled archive into a folder, and nowhere else."""
    with tarfile.open(fileobj=file, mode="r:") as members:
        members.extractall(folder, filter="data")


class TarFolder:
    """The files of an archive. If they all lie in one folder, their names are those within it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        members = {_checked_member(each): each for each in _members(file) if not each.isdir()}
        # macOS adds a member for the attributes of each file and folder.
        members = {path: each for path, each in members.items() if path.name[:2] != "._"}
        top = os.path.commonpath([str(path.parent) for path in members] or ["."])
        self._members = {str(path.relative_to(top)): each for path, each in members.items()}

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def size(self, name: str) -> int:
        return self._members[name].size

    def read(self, name: str) -> bytes:
        self._file.seek(self._members[name].offset_data)
        return self._file.read(self.size(name))

    def extract(self, folder: Path) -> None:
        """Write the files into an empty folder, and nowhere else."""
        for name, member in self._members.items():
            self._file.seek(member.offset_data)
            with _creating(folder, name) as copy:
                for start in range(0, member.size, _COPIED_BYTES):
                    copy.write(self._file.read(min(_COPIED_BYTES, member.size - start)))


class _Headers:
    """Lets `tarfile` read only so much of a file, since long headers can take it minutes."""

    def __init__(self, file: IO[bytes]) -> None:
        self.seek, self.tell, self._read = file.seek, file.tell, file.read
        self._left = _MOST_HEADER_BYTES

    def read(self, size: int) -> bytes:
        self._left -= size
        if not 0 <= size <= _LONGEST_HEADER_BYTES or self._left < 0:
            raise TooLarge("the tar archive has too many files, or too long a header")
        return self._read(size)


def _members(file: IO[bytes]) -> list[tarfile.TarInfo]:
    file.seek(0)
    try:
        with tarfile.open(fileobj=cast(IO[bytes], _Headers(file)), mode="r:") as opened:
            members = opened.getmembers()
            end = opened.offset
    except (OverflowError, RecursionError, ValueError, tarfile.TarError) as error:
        raise InvalidParameter(
            f"the body is no whole tar archive ({str(error)[:100]}). "
            "A compressed one needs the header Content-Encoding: gzip"
        ) from error
    file.seek(end)  # `tarfile` takes a damaged or missing header for the end.
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise InvalidParameter("the tar archive is cut short or damaged")
    return members


def _checked_member(member: tarfile.TarInfo) -> PurePosixPath:
    name = brief(member.name)
    if not member.isreg() or member.issparse() or member.size < 0:
        raise InvalidParameter(
            f"{name} in the tar archive is no plain file: "
            "make the archive with tar's --dereference and --hard-dereference"
        )
    if not _lies_within(member.name):
        raise InvalidParameter(f"{name} in the tar archive lies outside its folder")
    return PurePosixPath(member.name)


def _creating(folder: Path, name: str) -> IO[bytes]:
    try:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return (folder / name).open("xb")
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENAMETOOLONG, errno.ENOTDIR):
            raise
        raise InvalidParameter(f"{brief(name)} in the tar archive: {error.strerror}") from error


def _checked_name(name: str) -> str:
    """Refuse a name that leads out of the folder. A tenant chose it, and an admin may unpack it."""
    if not _lies_within(name):
        raise InvalidState(f"the model has a file {brief(name)}, which lies outside its folder")
    return name


def _lies_within(name: str) -> bool:
    path = PurePosixPath(name)
    is_relative = not path.is_absolute() and ".." not in path.parts
    return is_relative and 0 < len(path.parts) <= _MOST_LEVELS and name.isprintable()
