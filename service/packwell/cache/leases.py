"""Leases, which tell the cache whose references are still alive.

A process that refers to entries holds a lock on a file of its own, so the kernel ends its lease
when it dies.
"""

import fcntl
import os
import secrets
import weakref
from pathlib import Path

from packwell.cache.disk import locked

_held: "weakref.WeakSet[Leases]" = weakref.WeakSet()


class Leases:
    """Holds one cache object's lease, and lists those of all others.

    Use it inside a write transaction on the index. A private cache has no folder, and one lease
    that never ends.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._name = "" if folder else "private"

    @property
    def held(self) -> bool:
        """Whether this object has a lease at present."""
        return bool(self._name)

    def acquire(self) -> str:
        """Return the name of this object's lease, taking one if it has none."""
        if self._folder and not self._name:
            name = secrets.token_hex(8)
            self._folder.mkdir(exist_ok=True)
            descriptor = os.open(self._folder / name, os.O_CREAT | os.O_RDONLY, 0o644)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            self._release = weakref.finalize(
                self, _release, self._folder / name, descriptor, os.getpid()
            )
            self._name = name
            _held.add(self)
        return self._name

    def is_own(self, name: str) -> bool:
        """Return whether `name` is the lease that this object holds at present."""
        return name == self._name

    def active(self) -> list[str]:
        """List the leases that are held, and remove the files of those that have expired."""
        if not self._folder:
            return [self._name]
        names = []
        for path in self._folder.glob("[0-9a-f]" * 16):  # Any other file is somebody else's.
            try:
                with locked(path, wait=False):
                    path.unlink()
            except BlockingIOError:
                names.append(path.name)
            except FileNotFoundError:
                pass  # It has just been released.
        return names

    def release(self) -> None:
        """End this object's lease, and so all its references."""
        if self._folder and self._name:
            self._name = ""
            self._release()


def _release(path: Path, descriptor: int, owner_pid: int) -> None:
    if owner_pid == os.getpid():
        path.unlink(missing_ok=True)
    os.close(descriptor)


def _release_inherited() -> None:
    # A forked child must neither release its parent's references nor keep them alive.
    for leases in list(_held):
        leases.release()


os.register_at_fork(after_in_child=_release_inherited)
