"""Counts one inference call in the usage of its key and of each of its models."""

from collections.abc import Sequence

from packwell.store import UsageLog


class CallMeter:
    """Counts a call once it has found its models, so that a made-up name leaves no row.

    Use it as a context around the wait for the answer. A call that ends with any error, or whose
    client leaves, is a failure with no tokens. Its time counts all the same.
    """

    def __init__(self, usage: UsageLog, key: str) -> None:
        self._usage, self._key = usage, key
        self._models: dict[int, tuple[str, int]] = {}

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for name, tokens in list(self._models.values()):
            if error_type:
                self._usage.add(self._key, name, requests=1, failures=1)
            else:
                self._usage.add(self._key, name, requests=1, tokens=tokens)

    def note(self, first: int, names: Sequence[str], tokens: Sequence[int] = ()) -> None:
        """Note the call's models from the place `first` on, with their tokens once known."""
        self._models.update(enumerate(zip(names, tokens or [0] * len(names), strict=True), first))

    def add_compute(self, names: Sequence[str], ns: int) -> None:
        """Split a time equally between these models."""
        for name in names:
            self._usage.add(self._key, name, compute_ns=ns // len(names))
