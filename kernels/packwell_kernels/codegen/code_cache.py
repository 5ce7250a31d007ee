"""Keeps the compiler's machine code on disk, so that a restart compiles nothing."""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
from blake3 import blake3

_PACKAGE = Path(__file__).parents[1]
_CHECKSUM_BYTES = 32


@cache
def code_folder() -> Path:
    """The folder for this release's code, named by a hash of the package's sources.

    numba alone would miss a change to a function in another file.
    """
    digest = blake3(llvmlite.__version__.encode())
    for source in sorted(_PACKAGE.rglob("*.py")):
        digest.update(source.read_bytes())
    return _root() / digest.hexdigest(8)


def read_code(path: Path) -> bytes | None:
    """Return what `write_code` stored, or None if it is missing or damaged."""
    with suppress(OSError):
        stored = path.read_bytes()
        if blake3(code := stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return code
    return None


def write_code(path: Path, code: bytes) -> None:
    """Store `code` if the disk has room. The checksum makes a torn write harmless."""
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(blake3(code).digest() + code)


@cache
def _root() -> Path:
    try:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        root = Path(os.environ.get("PACKWELL_CODE_CACHE") or user_cache / "packwell").expanduser()
        root.mkdir(parents=True, exist_ok=True, mode=0o700)
        tempfile.TemporaryFile(dir=root).close()
    except (OSError, RuntimeError):  # a read-only home, or a user without one
        root = Path(tempfile.mkdtemp(prefix="packwell-code-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root
