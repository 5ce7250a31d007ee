"""Keeps the variants of an operator or of a model's region, and sizes one for each new shape.

Both are planned once for symbolic sizes. The result is a variant, which serves every shape that
its guards admit. A plan is a variant sized for one shape.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from packwell.errors import TooLarge
from packwell.locks import fork_safe_lock
from packwell.operators.budget import Meter
from packwell_kernels.runtime.reshape import Frame, Reshaper
from packwell_kernels.runtime.symbols import Trace, bits

_MAX_VARIANTS = 32
_MAX_CONSTANT_BYTES = 1 << 28  # of folded constants, in all variants but the latest


class Variant:
    """Holds kernel steps that were planned for symbolic sizes. `reshaper` sizes them natively."""

    def __init__(self, reshaper: Reshaper) -> None:
        self.reshaper = reshaper


_VariantT = TypeVar("_VariantT", bound=Variant)


class VariantCache(Generic[_VariantT]):
    """Keeps the latest variants. The newest is tried first, since it tends to be the most general.

    Any number of threads may use it at once, and only those that must plan take its lock.
    """

    def __init__(self) -> None:
        self._entries: tuple[tuple[Hashable, _VariantT], ...] = ()
        self._lock = fork_safe_lock()

    def reshape(
        self,
        key: Hashable,
        inputs: Sequence[Any],
        make_variant: Callable[[Trace], _VariantT],
        meter: Meter,
    ) -> tuple[_VariantT, Frame]:
        """Return a variant for `key` whose guards admit `inputs`, and its frame for them.

        If there is none, `make_variant` gets a trace with a symbol for each of the `inputs`.
        """
        words = list(map(bits, inputs))
        tried = self._entries
        if fit := _first_fit(tried, key, words):
            return fit
        meter.charge_plan()  # before the lock, so that a run which may not plan never waits
        with self._lock:
            # The thread that held the lock may have planned it.
            if self._entries is not tried and (fit := _first_fit(self._entries, key, words)):
                return fit
            with Trace(inputs) as trace:
                variant = make_variant(trace)
            if not (frame := variant.reshaper.frame(words)):
                raise TooLarge("the sizes of this run overflow 64 bits")
            self._entries = ((key, variant), *self._entries_to_keep())
            return variant, frame

    def _entries_to_keep(self) -> Iterator[tuple[Hashable, _VariantT]]:
        nbytes = 0
        for key, variant in self._entries[: _MAX_VARIANTS - 1]:
            nbytes += variant.reshaper.constant_bytes
            if nbytes > _MAX_CONSTANT_BYTES:
                return
            yield key, variant


def _first_fit(
    entries: Sequence[tuple[Hashable, _VariantT]], key: Hashable, words: Sequence[int]
) -> tuple[_VariantT, Frame] | None:
    for entry_key, variant in entries:
        if entry_key == key and (frame := variant.reshaper.frame(words)):
            return variant, frame
    return None
