"""Defines `Cancellation`, with which one thread ends a run on another."""

import ctypes

from packwell.errors import Cancelled


class Cancellation:
    """Ends every run whose `Budget` holds it, once it is cancelled. It cannot be reset."""

    def __init__(self) -> None:
        self._flag = ctypes.c_int64(0)

    def cancel(self) -> None:
        """Make the runs raise `Cancelled` soon. Any thread may call it, and it does not wait."""
        self._flag.value = 1

    @property
    def is_cancelled(self) -> bool:
        return bool(self._flag.value)

    @property
    def address(self) -> int:
        """The address at which native code reads the flag."""
        return ctypes.addressof(self._flag)

    def check(self) -> None:
        """Raise `Cancelled` if `cancel` has been called."""
        if self._flag.value:
            raise Cancelled("the run was cancelled")
