"""The limits on one run, and the meter that operators and models alike charge against them."""

from dataclasses import dataclass

from packwell.errors import TooLarge

_TABLE_ENTRY_BYTES = 32  # an index table's entry, with the temporaries that make it
_NUMPY_ELEMENT_COST = 64  # the multiply-adds that a kernel does while NumPy handles one element


@dataclass(frozen=True)
class Budget:
    """Limits on a run's memory and arithmetic. The defaults only keep counts from overflowing."""

    bytes: int = 1 << 46
    multiply_adds: int = 1 << 62

    def check(self, nbytes: int, multiply_adds: int = 0) -> None:
        if nbytes > self.bytes:
            raise TooLarge(
                f"a run needs {nbytes:,} bytes of outputs, tables and scratch: "
                f"the limit is {self.bytes:,}"
            )
        if multiply_adds > self.multiply_adds:
            raise TooLarge(
                f"a run needs {multiply_adds:,} multiply-adds: the limit is {self.multiply_adds:,}"
            )


class Meter:
    """The running cost of one plan. Charge it before taking the memory, or doing the work."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.bytes = self.multiply_adds = 0

    def charge(self, nbytes: int = 0, multiply_adds: int = 0) -> None:
        self.bytes += nbytes
        self.multiply_adds += multiply_adds
        self.budget.check(self.bytes, self.multiply_adds)

    def charge_table(self, entries: int) -> None:
        """Charge for a table with an entry for each index of an axis."""
        self.charge(entries * _TABLE_ENTRY_BYTES)

    def charge_numpy(self, elements: int) -> None:
        """Charge for NumPy's work on so many elements."""
        self.charge(0, elements * _NUMPY_ELEMENT_COST)
