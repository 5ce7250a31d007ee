"""Limits the memory and work of loading a model, which importers and passes all charge.

A small file can describe a vast graph or vast constants. So each limit is a fixed allowance, plus a
multiple of what the file really holds. Work is counted, never timed.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from packwell.errors import TooLarge
from packwell.operators.budget import Budget, Meter

_NODES = 200_000
_BYTES, _BYTES_PER_BYTE = 1 << 28, 16
_ELEMENTS, _ELEMENTS_PER_BYTE = 1 << 29, 64
_UNLIMITED = 1 << 46  # far from overflowing a size


class LoadMeter(Meter):
    """Counts expanded nodes, folded bytes, kept weights and work, against the limits on a load.

    Past a limit it raises `TooLarge`, unless `limited` is false. A refused charge is not counted.
    """

    def __init__(self, limited: bool = True) -> None:
        super().__init__(Budget())
        self._max_bytes = _BYTES
        self._max_elements = _ELEMENTS
        self._weights = self._elements = self._nodes = 0
        self._set_limited(limited)

    def grant(self, file_bytes: int) -> None:
        """Raise the limits for a file that has been read."""
        self._max_bytes += _BYTES_PER_BYTE * file_bytes
        self._max_elements += _ELEMENTS_PER_BYTE * file_bytes
        self._set_limited(self.limited)

    @contextmanager
    def enforcing_limits(self) -> Iterator[None]:
        """Apply the limits in the block, even if this load has none."""
        was_limited = self.limited
        self._set_limited(True)
        try:
            yield
        finally:
            self._set_limited(was_limited)

    def charge_expansion(self, nodes: int) -> None:
        """Charge for the nodes that inlining a function adds to the graph."""
        self._nodes = self._checked(self._nodes + nodes, _NODES, "its functions expand to {} nodes")

    def charge(self, nbytes: int = 0, multiply_adds: int = 0) -> None:
        """Charge for the memory of computed constants. `charge_numpy` counts their work."""
        what = "its computed constants take {} bytes"
        self.bytes = self._checked(self.bytes + nbytes, self._max_bytes, what)

    def charge_numpy(self, elements: int) -> None:
        """Charge for the elements that NumPy handles while the graph is simplified."""
        what = "simplifying it handles {} elements"
        self._elements = self._checked(self._elements + elements, self._max_elements, what)

    def charge_weights(self, nbytes: int) -> None:
        """Charge for a layer or a constant that the loaded model keeps."""
        what = "its layers and constants take {} bytes"
        self._weights = self._checked(self._weights + nbytes, self._max_bytes, what)

    def _set_limited(self, limited: bool) -> None:
        self.limited = limited
        self.budget = Budget(self._max_bytes if limited else _UNLIMITED)

    def _checked(self, count: int, limit: int, what: str) -> int:
        """Return `count`, or raise if it is past the limit. `what` words the error."""
        if not self.limited:
            limit = _UNLIMITED
        if count > limit:
            raise TooLarge(
                f"the model is too large to load: {what.format(f'{count:,}')} or more, "
                f"and the limit for this file is {limit:,}"
            )
        return count
