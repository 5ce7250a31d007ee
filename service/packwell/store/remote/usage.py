"""Keeps usage in the bucket. Each run of a worker writes its own, and a reader adds them up.

`usage/HOUR/WRITER.TOTAL` has a writer's rows for an hour. The total of their counts only grows, so
a write that arrives late replaces nothing, and a reader takes each writer's greatest. No id serves
for two runs, since a host's disk may have been cloned in between.
"""

import fcntl
import gzip
import json
import math
import shutil
import time
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from uuid import uuid4

from packwell.cache.disk import locked
from packwell.errors import InvalidState, Unavailable
from packwell.store.principals import UNRESTRICTED, Principal
from packwell.store.registry.mirror import Mirror
from packwell.store.remote.bucket import Bucket
from packwell.store.remote.replica import Replica
from packwell.store.tenants.usage_log import (
    HOUR,
    StoredRow,
    UsageHour,
    UsageLog,
    UsagePage,
    UsageQuery,
)

_SEND_SECONDS = 5
_LOCAL_DAYS = 2
_TRIES = 5


class BucketUsage:
    """Reads and writes the hours of usage in a bucket."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def send(self, writer: str, hour: int, rows: Sequence[StoredRow]) -> None:
        """Write all of a writer's rows for one hour, unless the bucket has them."""
        if not rows:
            return
        path = f"usage/{hour:012}/{writer}.{sum(sum(row[3:]) for row in rows):020}"
        own = [each.path for each in self._bucket.list(f"usage/{hour:012}") if writer in each.path]
        if max(own, default="") < path:
            self._bucket.put(path, gzip.compress(json.dumps(rows).encode(), mtime=0))
        for earlier in own:
            if earlier < path:
                self._bucket.delete(earlier)

    def paths(self, since: float = 0, until: float = math.inf) -> dict[int, frozenset[str]]:
        """Return each writer's latest object for the hours that start between two times."""
        latest: dict[int, dict[str, str]] = defaultdict(dict)
        listed = self._bucket.list("usage", after=f"usage/{max(0, math.ceil(since)):012}")
        for path in sorted(each.path for each in listed):
            _, hour, name = path.split("/")
            if int(hour) < until:
                latest[int(hour)][name.partition(".")[0]] = path
        return {hour: frozenset(by_writer.values()) for hour, by_writer in latest.items()}

    def read(self, paths: Iterable[str]) -> list[StoredRow] | None:
        """Return the rows of these objects, or None if a host has just replaced one."""
        rows: list[StoredRow] = []
        for content in self._bucket.map(self._bucket.get, paths):
            if content is None:
                return None
            try:
                rows += map(tuple, json.loads(gzip.decompress(content)))
            except (EOFError, OSError, ValueError, zlib.error) as error:
                raise InvalidState(f"an hour of the bucket's usage is damaged: {error}") from error
        return rows

    def copy_to(
        self, log: UsageLog, copied: dict[int, frozenset[str]], since: float, until: float
    ) -> None:
        """Give a log the sums of all hosts. `copied` says which objects it has already."""
        for _ in range(_TRIES):
            changed = self.paths(since, until).items() - copied.items()
            for hour, paths in changed:
                if (rows := self.read(paths)) is not None:
                    log.replace_hour(hour, rows)
                    copied[hour] = paths
            if changed <= copied.items():
                return
        raise Unavailable("the hosts keep replacing their usage while it is read; try again")

    def forget_before(self, moment: float) -> None:
        for listed in self._bucket.list("usage"):
            if int(listed.path.split("/")[1]) + HOUR <= moment:
                self._bucket.delete(listed.path)


class RemoteUsageLog(UsageLog):
    """Counts on this host's disk, and sends that to the bucket every few seconds."""

    def __init__(self, replica: Replica, mirror: Mirror) -> None:
        self._counts, self._writer = replica.folder / "counts", uuid4().hex
        self._counts.mkdir(exist_ok=True)
        self._hold = (self._counts / f"{self._writer}.lock").open("w")
        fcntl.flock(self._hold, fcntl.LOCK_EX)
        (own := self._counts / self._writer).mkdir()
        super().__init__(own)
        self._replica, self._bucket, self._mirror = replica, BucketUsage(replica.bucket), mirror
        (sums := replica.folder / "usage").mkdir(exist_ok=True)
        self._sums, self._copied = UsageLog(sums), dict[int, frozenset[str]]()
        self._unsent: set[int] = set()
        self._sent_at = -math.inf
        self._has_sent_leftovers = False

    def flush(self, *, may_defer: bool = False) -> Collection[tuple[int, str, str]]:
        places = super().flush()
        with self._flush_lock:
            self._unsent.update(hour for hour, _, _ in places)
            if places:
                self._mirror.mark_used({model for _, _, model in places})
            if self._unsent and (not may_defer or time.monotonic() - self._sent_at > _SEND_SECONDS):
                self._replica.follower.check_reachable()
                for hour in sorted(self._unsent):
                    self._bucket.send(self._writer, hour, self.rows_of(hour))
                    self._unsent.remove(hour)
                self._sent_at = time.monotonic()
                super().forget_older_than(_LOCAL_DAYS)
            if not self._has_sent_leftovers and self._replica.follower.is_reachable:
                self._send_leftovers()
        return places

    def page(self, query: UsageQuery, reader: Principal = UNRESTRICTED) -> UsagePage:
        return self._of_all_hosts(query).page(query, reader)

    def hourly(self, query: UsageQuery, reader: Principal = UNRESTRICTED) -> list[UsageHour]:
        return self._of_all_hosts(query).hourly(query, reader)

    def forget_older_than(self, days: int) -> None:
        self._bucket.forget_before(time.time() - 24 * days * HOUR)
        self._sums.forget_older_than(days)

    def close(self) -> None:
        super().close()
        self._sums.close()
        self._hold.close()

    def _of_all_hosts(self, query: UsageQuery) -> UsageLog:
        """Return the log of all hosts' sums, which is now up to date for a query's hours."""
        self._replica.follower.check_reachable()
        since, until = _seconds(query.since, 0) - HOUR + 1, _seconds(query.until, math.inf)
        with locked(self._replica.folder):  # So no worker writes older sums over another's.
            self._bucket.copy_to(self._sums, self._copied, since, until)
        return self._sums

    def _send_leftovers(self) -> None:
        """Send and delete the counts of the runs that have ended, and so hold no lock."""
        for folder in filter(Path.is_dir, self._counts.iterdir()):
            with folder.with_suffix(".lock").open("w") as hold, suppress(BlockingIOError):
                fcntl.flock(hold, fcntl.LOCK_EX | fcntl.LOCK_NB)
                with closing(UsageLog(folder)) as ended:
                    for hour in ended.hours():
                        self._bucket.send(folder.name, hour, ended.rows_of(hour))
                shutil.rmtree(folder, ignore_errors=True)
                Path(hold.name).unlink(missing_ok=True)
        self._has_sent_leftovers = True


def _seconds(moment: datetime | None, default: float) -> float:
    return moment.timestamp() if moment else default
