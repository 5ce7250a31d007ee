"""Removes the sources that nothing in a bucket has named for a grace period.

Before it deletes a path, it says so in the log. A push that is ordered after that entry sends the
blob to a spare path, and one that is ordered before it is seen. So the outcome depends on no clock,
however long either is paused. The grace period is only for hosts that are still reading.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import closing
from datetime import timedelta
from typing import NamedTuple
from uuid import uuid4

from packwell.progress import Progress, reporting
from packwell.store.registry import values
from packwell.store.registry.values import CACHE, CacheValue, Values
from packwell.store.remote import layout
from packwell.store.remote.bucket import Bucket, Listed
from packwell.store.remote.log import Log
from packwell.store.remote.sources import BucketSources

_CONDEMNED_AT_ONCE = 1000
_CLOCK = "clock"


class Collected(NamedTuple):
    """How many source objects were removed, their size, and how many are left."""

    removed: int
    removed_bytes: int
    kept: int


def collect_garbage(
    url: str, grace: timedelta, *, dry_run: bool = False, progress: Progress | None = None
) -> Collected:
    """Remove the unnamed sources at a URL, or with `dry_run` only count them."""
    with closing(Bucket(url)) as bucket:
        layout.read_id(bucket)
        layout.check_conditional_writes(bucket)
        return _Collection(bucket).run(grace, dry_run, progress)


class _Collection:
    """One run, which knows every blob that has been named from some position on."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket, self._log, self._sources = bucket, Log(bucket), BucketSources(bucket)
        self._subject = values.COLLECTION + uuid4().hex
        self._named: set[str] = set()
        self._position = 0

    def run(self, grace: timedelta, dry_run: bool, progress: Progress | None) -> Collected:
        self._bucket.put(_CLOCK, b"")
        now = self._bucket.head(_CLOCK)
        assert now
        cutoff = now.written - grace
        stored = list(self._sources.listed())
        end = self._log.end()
        self._position = self._log.position_at(cutoff, end)
        self._note(self._log.between(0, self._position))
        self._read_up_to(end)
        old = [(digest, each) for digest, each in stored if each.written <= cutoff]
        removed = unnamed = self._unnamed(old)
        if not dry_run:
            starts = range(0, len(unnamed), _CONDEMNED_AT_ONCE)
            batches = [unnamed[start : start + _CONDEMNED_AT_ONCE] for start in starts]
            steps = reporting(batches, progress, lambda _: "sources")
            removed = [each for batch in steps for each in self._remove(batch)]
        nbytes = sum(each.size for _, each in removed)
        return Collected(len(removed), nbytes, len(stored) - len(removed))

    def _remove(self, batch: Sequence[tuple[str, Listed]]) -> list[tuple[str, Listed]]:
        """Condemn, delete and release. After a failure the paths stay condemned, which is safe."""
        while batch := self._unnamed(batch):
            paths = [each.path for _, each in batch]
            if self._append(json.dumps(paths)):
                list(self._bucket.map(self._bucket.delete, paths))
                while not self._append(""):
                    pass
                break
        return list(batch)

    def _append(self, value: str) -> bool:
        """Try to write the next entry. If a host was first, read what it has named."""
        if not self._log.append(self._position + 1, {self._subject: value}):
            self._read_up_to(self._log.end(self._position))
            return False
        self._position += 1
        self._log.write_snapshot(self._position)
        return True

    def _read_up_to(self, end: int) -> None:
        for entry in self._log.each_between(self._position, end):
            self._note(entry)
        self._position = end

    def _note(self, changed: Values) -> None:
        records = {digest for _, digest in values.records_in(changed)} - self._named
        for record in self._bucket.map(self._sources.record, records):
            self._named.update(record.sizes)
        self._named.update(records)
        for subject, text in changed.items():
            if text and subject.startswith(CACHE):
                self._named.add(CacheValue.from_json(text).fixed)

    def _unnamed(self, objects: Iterable[tuple[str, Listed]]) -> list[tuple[str, Listed]]:
        return [(digest, each) for digest, each in objects if digest not in self._named]
