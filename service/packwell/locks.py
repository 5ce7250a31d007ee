"""Thread locks, for every layer, that a forked child finds unlocked."""

import os
import threading
import weakref

_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()


def fork_safe_lock() -> threading.Lock:
    """A lock for state that is usable at any moment. Its holder does not survive a fork."""
    _locks.add(lock := threading.Lock())
    return lock


def _release_in_child() -> None:
    for lock in _locks:
        if lock.locked():
            lock.release()


os.register_at_fork(after_in_child=_release_in_child)
