"""The one budget for loading a model, which the importer and every pass charge.

A small file can describe a vast graph or vast constants. So each limit is a fixed allowance, plus
a multiple of what the file really holds. Work is counted, never timed.
"""

from packwell.errors import TooLarge
from packwell.operators.budget import Budget, Meter

_NODES = 200_000
_BYTES, _BYTES_PER_BYTE = 1 << 28, 16
_ELEMENTS, _ELEMENTS_PER_BYTE = 1 << 29, 64
_UNLIMITED = 1 << 46  # far from overflowing a size


class LoadMeter(Meter):
    """Counts expanded nodes, folded bytes, kept weights and work, and refuses if `limited`."""

    def __init__(self, limited: bool = True) -> None:
        super().__init__(Budget(_BYTES if limited else _UNLIMITED))
        self._most_nodes, self._most_elements = (
            (_NODES, _ELEMENTS) if limited else (_UNLIMITED,) * 2
        )
        self._weights = self._elements = self._nodes = 0

    def grant(self, file_bytes: int) -> None:
        """Raise the limits for a file that has been read."""
        self.budget = Budget(self.budget.bytes + _BYTES_PER_BYTE * file_bytes)
        self._most_elements += _ELEMENTS_PER_BYTE * file_bytes

    def charge_expansion(self, nodes: int) -> None:
        self._nodes += nodes
        _check(self._nodes, self._most_nodes, "its functions expand to {} nodes")

    def charge(self, nbytes: int = 0, multiply_adds: int = 0) -> None:
        self.bytes += nbytes
        _check(self.bytes, self.budget.bytes, "its computed constants take {} bytes")

    def charge_numpy(self, elements: int) -> None:
        self._elements += elements
        _check(self._elements, self._most_elements, "simplifying it handles {} elements")

    def charge_weights(self, nbytes: int) -> None:
        """Charge for a layer or a constant that the loaded model keeps."""
        self._weights += nbytes
        _check(self._weights, self.budget.bytes, "its layers and constants take {} bytes")


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooLarge(
            f"the model is too large to load: {what.format(f'{count:,}')} or more, "
            f"and the limit for this file is {limit:,}"
        )
