"""Defines the limits on one run, and the meter that operators and models charge against them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from packwell.errors import TooLarge
from packwell.operators.cancellation import Cancellation
from packwell_kernels.runtime.scheduler import NO_STOP_FLAG
from packwell_kernels.runtime.symbols import hint, maximum

_TABLE_ENTRY_BYTES = 32  # an index table's entry, with the temporaries that make it
_NUMPY_ELEMENT_COST = 64  # the multiply-adds that a kernel does while NumPy handles one element


@dataclass(frozen=True)
class Budget:
    """Limits one run's memory, arithmetic, loops and planning, and can end it early."""

    bytes: int = 1 << 46
    multiply_adds: int = 1 << 62
    loop_iterations: int = 1_000_000
    """The turns of all of a run's Loop, Scan and recurrent nodes together."""
    plans: int = 1 << 62
    """The plans that a run may make in Python. With 0, it runs only what is already planned."""
    replanning: int = 400_000
    """The total size of the plans that a run may make of its regions after each one's first eight.

    A plan's size is about 300 for a few nodes, and grows with its tensors, sizes and steps.
    """
    cancellation: Cancellation | None = None
    """Ends a run early. An operator's plan does not keep it, so pass the budget to `Plan.run`."""

    @property
    def stop_flag(self) -> int:
        """The address at which native code learns that the run is cancelled."""
        return NO_STOP_FLAG if self.cancellation is None else self.cancellation.address

    def check_cancelled(self) -> None:
        """Raise `Cancelled` if the run has been cancelled."""
        if self.cancellation is not None:
            self.cancellation.check()

    def check(self, nbytes: int, multiply_adds: int = 0) -> None:
        """Raise if a run of this cost is past the limits, or is cancelled."""
        if self.cancellation is not None:
            self.cancellation.check()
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
    """Adds up the cost of a plan or a run. Charge it before taking memory or doing work.

    While a plan is traced the costs are symbols, which each run then checks at its own shape.
    """

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.bytes = self.multiply_adds = self.largest_tensor = self.turns = self.plans = 0

    def charge(self, nbytes: int = 0, multiply_adds: int = 0) -> None:
        """Add memory and arithmetic to the totals, and raise if they pass the budget."""
        self.bytes += nbytes
        self.multiply_adds += multiply_adds
        self.budget.check(hint(self.bytes), hint(self.multiply_adds))

    def check_tensor(self, shape: Sequence[int], itemsize: int) -> None:
        """Limit a tensor that may take no memory, such as a broadcast or an empty one."""
        nbytes = prod(size or 1 for size in shape) * itemsize
        self.largest_tensor = maximum(self.largest_tensor, nbytes)
        if hint(nbytes) > (limit := self.budget.bytes):
            raise TooLarge(
                f"a tensor of shape {list(shape)} takes {nbytes} bytes, and the limit is {limit}"
            )

    def charge_turns(self, turns: int) -> None:
        """Count turns of a Loop, a Scan or a recurrent layer."""
        self.turns += turns
        if hint(self.turns) > (limit := self.budget.loop_iterations):
            raise TooLarge(f"its loops pass the limit of {limit:,} iterations")

    def charge_plan(self, count: int = 1) -> None:
        """Count plans that are about to be made in Python, which may also compile or import."""
        self.plans += count
        if self.plans > (limit := self.budget.plans):
            raise TooLarge(f"a run needs {self.plans:,} new plans or more: the limit is {limit:,}")

    def charge_table(self, entries: int) -> None:
        """Charge for a table with an entry for each index of an axis."""
        self.charge(entries * _TABLE_ENTRY_BYTES)

    def charge_numpy(self, elements: int) -> None:
        """Charge for NumPy's work on so many elements."""
        self.charge(0, elements * _NUMPY_ELEMENT_COST)
