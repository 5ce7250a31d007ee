"""Keeps the symbolic plans of an operator or a region, and picks one whose guards admit a shape."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from packwell.errors import TooLarge
from packwell.locks import fork_safe_lock
from packwell_kernels.runtime.reshape import Frame, Reshaper
from packwell_kernels.runtime.symbols import Trace, bits

Variant = TypeVar("Variant")

_MOST_KEPT = 32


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
    ) -> tuple[Variant, Frame]:
        """Find a variant for `key` and size it for `inputs`. If there is none, `plan` makes it."""
        words, kept = list(map(bits, inputs)), self._kept
        for own_key, reshaper, variant in kept:
            if own_key == key and (frame := reshaper.frame(words)):
                return variant, frame
        with self._lock:
            if self._kept is kept:
                with Trace(inputs) as trace:
                    reshaper, variant = plan(trace)
                if not (frame := reshaper.frame(words)):
                    raise TooLarge("the sizes of this run overflow 64 bits")
                self._kept = ((key, reshaper, variant), *kept[: _MOST_KEPT - 1])
                return variant, frame
        return self.reshape(key, inputs, plan)  # Whoever we waited for may have planned it.
