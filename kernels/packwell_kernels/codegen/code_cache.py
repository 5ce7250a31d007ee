"""Keeps compiled code on disk, with checksums, so that a restart compiles nothing.

Code that is missing or damaged is compiled again, and code that cannot be written stays in memory.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
from blake3 import blake3

_PACKAGE = Path(__file__).parents[1]
_CHECKSUM_BYTES = 32

compile_listeners: list[Callable[[bool], None]] = []
"""Each is called with True when code is found missing, and with False once it is compiled."""


def read_code(name: str) -> bytes | None:
    """Return what `write_code` stored. After None, the caller compiles it and calls that."""
    with suppress(OSError):
        stored = (_folder() / name).read_bytes()
        if _checksum(name, code := stored[_CHECKSUM_BYTES:]) == stored[:_CHECKSUM_BYTES]:
            return code
    for listener in compile_listeners:
        listener(True)
    return None


def write_code(name: str, code: bytes) -> None:
    """Store `code` if the disk takes it. The checksum makes a torn write harmless."""
    with suppress(OSError):
        _folder().parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        _folder().mkdir(exist_ok=True)
        (_folder() / name).write_bytes(_checksum(name, code) + code)
    for listener in compile_listeners:
        listener(False)


def _checksum(name: str, code: bytes) -> bytes:
    return blake3(name.encode()).update(code).digest()


@cache
def _folder() -> Path:
    """The folder for this release's code, named by a hash of the package's sources."""
    digest = blake3(llvmlite.__version__.encode())
    for source in sorted(_PACKAGE.rglob("*.py")):
        digest.update(source.read_bytes())
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        root = Path(os.environ.get("PACKWELL_CODE_CACHE") or f"{user_cache}/packwell").expanduser()
    except RuntimeError as error:
        raise FileNotFoundError("this user has no home folder") from error
    return root / digest.hexdigest(8)
