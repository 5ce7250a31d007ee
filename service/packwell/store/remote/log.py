"""The bucket's log: numbered objects that are written only if absent, and so order all changes.

What a bucket holds is a map from subjects, such as `name/acme`, to lines of JSON. An entry gives
some subjects new values. A snapshot has the net result of a range of entries: that of number n
reaches back by the lowest set bit of n, as in a Fenwick tree. So any position is a few objects
away from any other, and no change costs more as the log grows. No entry is ever deleted, since a
host that was paused could write its number again.
"""

import gzip
import time
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from uuid import uuid4

from packwell.errors import InvalidState, OutcomeUnknown, Unavailable
from packwell.store.registry.values import Values
from packwell.store.remote.bucket import Bucket

SNAPSHOT_EVERY = 16
_ID_BYTES = 55  # 32 digits as a gzip member
_PATIENCE_SECONDS = 30  # for finding out whether a write was made
_PAUSE_SECONDS = 0.05


class Log:
    """Reads and appends. A position is the number of the last entry, and 0 before the first."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._last_seen = 0, b""  # an entry's number and id

    def newer_than(self, position: int) -> tuple[int, Values]:
        """Return the latest position, and the net changes since another. None takes one request."""
        values: Values = {}
        for _ in range(SNAPSHOT_EVERY if position else 0):
            if (content := self._bucket.get(_entry(position + 1))) is None:
                return position, values
            position += 1
            self._last_seen = position, content[:_ID_BYTES]
            values |= _decode(content, _entry(position))
        end = self.end(position)
        return end, values | self.between(position, end)

    def end(self, position: int = 0) -> int:
        """Return the last entry's number, by doubling a step and then halving it."""

        def is_absent(number: int) -> bool:
            return self._bucket.head(_entry(number)) is None

        step = 1
        while not is_absent(position + step):
            position, step = position + step, 2 * step
        return position + bisect_left(range(position + 1, position + step), True, key=is_absent)

    def between(self, start: int, end: int) -> Values:
        """Return the net changes of the entries after `start`, up to `end`."""
        values: Values = {}
        cover = list(_cover(start, end))[::-1]
        for (path, after, last), content in zip(
            cover, self._bucket.map(self._bucket.get, [each[0] for each in cover]), strict=True
        ):
            if last - after > 1:  # Its writer may have died, and its entries say the same.
                try:
                    values |= _decode(content, path)
                except InvalidState:
                    values |= self._without_snapshot(after, last)
            else:
                values |= _decode(content, path)
        return values

    def each_between(self, start: int, end: int) -> Iterator[Values]:
        """Yield every entry after `start`, up to `end`, those that were superseded too."""
        paths = map(_entry, range(start + 1, end + 1))
        return self._bucket.map(lambda path: _decode(self._bucket.get(path), path), paths)

    def append(self, number: int, values: Values) -> bool:
        """Write an entry, unless another host has taken its number. Return whether it is ours.

        If an answer is lost, the entry's random id tells. So none is written twice.
        """
        path, content = _entry(number), _encode(values)
        deadline, is_in_doubt = time.monotonic() + _PATIENCE_SECONDS, False
        while True:
            try:
                if self._bucket.create(path, content):
                    self._last_seen = number, content[:_ID_BYTES]
                    return True
            except Unavailable as error:
                is_in_doubt, reason = True, str(error)
            with suppress(Unavailable):
                if (stored := self._bucket.get(path)) is not None:
                    self._last_seen = number, stored[:_ID_BYTES]
                    return stored == content
            if not is_in_doubt:  # Another write to it was under way, and may have failed.
                return False
            if time.monotonic() > deadline:
                raise OutcomeUnknown(
                    f"the bucket stopped answering while it took the change, which may or may not "
                    f"have been made: look before you send it again ({reason})"
                )
            time.sleep(_PAUSE_SECONDS)

    def write_snapshot(self, number: int) -> None:
        """Write the snapshot that ends with an entry, if there is to be one."""
        if number % SNAPSHOT_EVERY == 0:
            start = _start_of(number)
            values = self._without_snapshot(start, number)
            kept = values if start else {subject: v for subject, v in values.items() if v}
            self._bucket.put(_snapshot(number), _encode(kept))

    def id_of(self, number: int) -> bytes:
        """Return what tells an entry from any other that could have its number."""
        seen, id = self._last_seen
        return id if seen == number else self._bucket.get_start(_entry(number), _ID_BYTES) or b""

    def check_has(self, number: int, id: bytes) -> None:
        """Raise if an entry that was read is gone or is another, as after a bucket's rollback."""
        if number and self._bucket.get_start(_entry(number), _ID_BYTES) != id:
            raise Unavailable(
                "the bucket has lost changes that this host has read: put it back as it was, or "
                "start each host with an empty --store"
            )

    def position_at(self, moment: datetime, end: int) -> int:
        """Return the last entry up to `end` that was written by then, by the bucket's clock."""

        def is_later(number: int) -> bool:
            listed = self._bucket.head(_entry(number))
            return listed is None or listed.written > moment

        return bisect_left(range(1, end + 1), True, key=is_later)

    def _without_snapshot(self, start: int, end: int) -> Values:
        last = _decode(self._bucket.get(_entry(end)), _entry(end))
        return self.between(start, end - 1) | last


def _entry(number: int) -> str:
    return f"log/{number:012}.gz"


def _snapshot(number: int) -> str:
    return f"snapshots/{number:012}.gz"


def _start_of(snapshot: int) -> int:
    return snapshot & (snapshot - 1)


def _cover(start: int, end: int) -> Iterator[tuple[str, int, int]]:
    """Yield the paths that make up a range, the last first, each with its own start and end."""
    while end > start:
        has_snapshot = end % SNAPSHOT_EVERY == 0 and _start_of(end) >= start
        after = _start_of(end) if has_snapshot else end - 1
        yield (_snapshot if has_snapshot else _entry)(end), after, end
        end = after


def _encode(values: Values) -> bytes:
    """Write a random id, and then a line for each subject. A deleted one has no value."""
    lines = "".join(f"\n{subject}\t{values[subject]}" for subject in sorted(values))
    id = gzip.compress(uuid4().hex.encode(), compresslevel=0, mtime=0)  # so it can be read alone
    return id + gzip.compress(lines.encode(), compresslevel=1, mtime=0)


def _decode(content: bytes | None, path: str) -> Values:
    if not content:
        raise InvalidState(f"the bucket's {path} is missing or empty")
    try:
        _, *lines = gzip.decompress(content).decode().split("\n")
        return dict(line.split("\t") for line in lines)
    except (EOFError, OSError, ValueError, zlib.error) as error:
        raise InvalidState(f"the bucket's {path} is damaged: {error}") from error
