"""Describes a request that has been checked, in the form in which runs take it piece by piece."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from packwell.operators import Budget
from packwell.server.inference.requests import InferenceResponse


class Share(Protocol):
    """One request's part of one run."""

    @property
    def size(self) -> int:
        """Its tokens, or the rows of its batch."""

    @property
    def rows(self) -> int:
        """Its texts or pictures, or the rows of its batch."""


class Workload(Protocol):
    """What is left to compute of one request: its texts or pictures, or its batch of tensors."""

    @property
    def capacity(self) -> int:
        """The size up to which a run takes shares."""

    @property
    def merge_key(self) -> Hashable:
        """Equal for workloads whose next shares may fit in one run."""

    @property
    def is_done(self) -> bool:
        """Whether all of it has been taken."""

    def take(self, room: int, first: Any) -> Share | None:
        """Take what fits in `room` beside a run's `first` share. A new run always gets a share."""

    def run(self, shares: Sequence[Any], budget: Budget) -> None:
        """Compute these shares together, whichever workloads they are of."""


class Computation(NamedTuple):
    """A request's workload, and what makes the response once that is done."""

    workload: Workload
    respond: Callable[[], InferenceResponse]
    counts_tokens: bool = True
