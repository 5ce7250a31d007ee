"""Keeps the symbolic plans of an operator or a region, and picks one whose guards admit a shape."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from packwell.errors import TooLarge
from packwell.locks import fork_safe_lock
from packwell.operators.budget import Meter
from packwell_kernels.runtime.reshape import Frame, Reshaper
from packwell_kernels.runtime.symbols import Trace, bits

Variant = TypeVar("Variant")

_MOST_KEPT = 32
_MOST_KEPT_BYTES = 1 << 28  # of folded constants, in all but the latest


class Variants(Generic[Variant]):
    """The latest is tried first, since it tends to be the most general."""

    def __init__(self) -> None:
        self._kept: tuple[tuple[Hashable, Reshaper, Variant], ...] = ()
        self._lock = fork_safe_lock()

    def reshape(
        self,
        key: Hashable,
        inputs: Sequence[Any],
        plan: Callable[[Trace], tuple[Reshaper, Variant]],
        meter: Meter,
    ) -> tuple[Variant, Frame]:
        """Find a variant for `key` and size it for `inputs`. If there is none, `plan` makes it."""
        words, tried = list(map(bits, inputs)), self._kept
        if found := _first_fit(tried, key, words):
            return found
        meter.charge_plan()  # before the lock, so that a run which may not plan never waits
        with self._lock:
            # Whoever we waited for may have planned it.
            if self._kept is not tried and (found := _first_fit(self._kept, key, words)):
                return found
            with Trace(inputs) as trace:
                reshaper, variant = plan(trace)
            if not (frame := reshaper.frame(words)):
                raise TooLarge("the sizes of this run overflow 64 bits")
            self._kept = ((key, reshaper, variant), *self._still_kept())
            return variant, frame

    def _still_kept(self) -> Iterator[tuple[Hashable, Reshaper, Variant]]:
        nbytes = 0
        for key, reshaper, variant in self._kept[: _MOST_KEPT - 1]:
            nbytes += reshaper.constant_bytes
            if nbytes > _MOST_KEPT_BYTES:
                return
            yield key, reshaper, variant


def _first_fit(
    kept: Sequence[tuple[Hashable, Reshaper, Variant]], key: Hashable, words: Sequence[int]
) -> tuple[Variant, Frame] | None:
    for own_key, reshaper, variant in kept:
        if own_key == key and (frame := reshaper.frame(words)):
            return variant, frame
    return None
