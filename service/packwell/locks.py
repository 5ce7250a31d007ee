"""Makes thread locks that a forked child finds unlocked."""

import os
import threading
import weakref

_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()


def fork_safe_lock() -> threading.Lock:
    """Return a lock that is released in a forked child, where its holder does not exist.

    The state that it guards must be usable at any moment, since a fork may come amid a change.
    """
    _locks.add(lock := threading.Lock())
    return lock


def _release_in_child() -> None:
    for lock in _locks:
        if lock.locked():
            lock.release()


os.register_at_fork(after_in_child=_release_in_child)
