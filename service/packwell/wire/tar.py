"""Writes a model's folder as a tar archive, and reads one back."""

import tarfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from packwell.errors import InvalidState
from packwell.wire.documents import brief
from packwell.wire.tensors import Chunk

MEDIA_TYPE = "application/x-tar"


def archive(files: Mapping[str, np.ndarray]) -> list[Chunk]:
    """Return the chunks of an archive, which view the files' bytes and do not copy them."""
    chunks: list[Chunk] = []
    for name, content in sorted(files.items()):
        member = tarfile.TarInfo(_checked_name(name))
        member.size = len(content)
        chunks += member.tobuf(), content.data, bytes(-len(content) % tarfile.BLOCKSIZE)
    return [*filter(len, chunks), bytes(2 * tarfile.BLOCKSIZE)]


def extract(file: IO[bytes], folder: Path) -> None:
    """Write an archive's files into a folder, and nowhere else."""
    with tarfile.open(fileobj=file, mode="r:") as members:
        members.extractall(folder, filter="data")


def _checked_name(name: str) -> str:
    """Refuse a name that leads out of the folder. A tenant chose it, and an admin may unpack it."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or not name.isprintable():
        raise InvalidState(f"the model has a file {brief(name)}, which lies outside its folder")
    return name
