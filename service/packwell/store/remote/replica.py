"""Makes a store the local cache of a bucket, which takes each change before the store does."""

import json
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import NamedTuple
from uuid import uuid4

import numpy as np
from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

from packwell.errors import InvalidState, NotFound, OutcomeUnknown, Unavailable
from packwell.store.blobs import BlobStore, PendingBlobs
from packwell.store.directory import StoreDirectory
from packwell.store.loading.definitions import ModelDefinition, from_document
from packwell.store.loading.version_record import VersionRecord
from packwell.store.principals import Key, Principal
from packwell.store.records import Registration, RegistrationRemoved, RemoteVersion
from packwell.store.registry import values
from packwell.store.registry.rows import KeyRow
from packwell.store.registry.values import CACHE, KEY, NAME, NameValue, Values
from packwell.store.registry.writes import NameUpdate, Stored
from packwell.store.remote import identity, layout
from packwell.store.remote.bucket import AccessDenied, Bucket
from packwell.store.remote.disk import DiskLimit
from packwell.store.remote.follower import Follower, run_logged
from packwell.store.remote.log import Log
from packwell.store.remote.sources import BucketSources, Outgoing
from packwell.store.upstream import Conflict, Item, Result, Upstream

_TIDY_SECONDS = 0.5
_PUSHES = "pushes/"  # Each push by a key with `max_bytes` writes this, so that no two pass unseen.


class Entry(NamedTuple):
    """An entry for the log, and the blobs that the bucket must have before it."""

    values: Values
    blobs: Outgoing = MappingProxyType({})


class RemoteStatus(TypedDict):
    """Whether the bucket answers, and how long ago this host last had all of its changes."""

    reachable: bool
    behind_seconds: float
    position: int
    store_bytes: int


class Replica(Upstream):
    """Orders changes by the bucket's log, and fetches what the store lacks.

    A change is worked out on the registry as it is, and takes the next number. If other hosts took
    that, it tries the one after theirs, unless they changed something that it depends on.
    """

    has_every_source = True

    def __init__(self, directory: StoreDirectory, url: str, max_bytes: int | None) -> None:
        super().__init__(directory.registry)
        self._directory, self._mirror = directory, directory.registry.mirror
        self._blobs = BlobStore(directory.sources)
        self.bucket = Bucket(url)
        self.sources, self._log = BucketSources(self.bucket), Log(self.bucket)
        self.folder = directory.path / identity.FOLDER
        self._closed = threading.Event()
        self._snapshots_due: list[int] = []
        self._is_checked = False
        # Of the change that holds the write lock:
        self._began_at, self._subjects, self._values = 0, set[str](), Values()
        self._is_made = False
        self._join(max_bytes)

    def start(self, sweep: Callable[[], None]) -> None:
        """Begin to follow the log. `sweep` removes the files that no version uses."""
        self.disk = DiskLimit(self._directory, self._max_bytes, self.folder / "size", sweep)
        self._threads = [
            threading.Thread(target=task, name="packwell-remote", daemon=True)
            for task in (partial(self.follower.follow, self._closed), self._keep_tidy)
        ]
        for thread in self._threads:
            thread.start()

    def status(self) -> RemoteStatus:
        return {
            "reachable": self.follower.is_reachable,
            "behind_seconds": self.follower.seconds_behind,
            "position": self._mirror.position,
            "store_bytes": self.disk.estimate,
        }

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(1 if self.follower.is_reachable else 0)
        self.bucket.close()

    # Reading

    def look(self, since: float | None = None) -> bool:
        self.follower.look(since or time.monotonic())
        return True

    def record_of(self, stub: Registration) -> VersionRecord:
        assert stub.remote
        self.follower.check_reachable()
        return self.sources.record(stub.remote.record)

    def fetch(self, digests: Collection[str]) -> dict[str, np.ndarray]:
        self.follower.check_reachable()
        return self.sources.fetch(digests)

    def lacking(self, digests: Collection[str]) -> set[str]:
        if digests:
            self.follower.check_reachable()
        return self.sources.lacking(digests)

    def map(self, call: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return self.bucket.map(call, items)

    def note_written(self, nbytes: int) -> None:
        run_logged(partial(self.disk.note_written, nbytes))  # The change itself has been made.

    # Changing

    def catch_up(self) -> None:
        self.follower.catch_up(checks_log=True)
        if not self._is_checked:  # The bucket was down at the start.
            self._check_bucket()

    @contextmanager
    def ordering(self, subject: str, by: Principal) -> Iterator[None]:
        self._began_at, self._is_made = self._mirror.position, False
        self._subjects, self._values = {subject}, {}
        if isinstance(by, Key):
            self._subjects.add(KEY + by.name)
            if by.rights.max_bytes is not None:
                self._subjects.add(_PUSHES + by.name)
                self._values[_PUSHES + by.name] = ""
        try:
            yield
        except (Conflict, OutcomeUnknown):
            raise
        except Exception as error:  # It may be due to a change that was applied meanwhile.
            if not self._is_made and self._has_conflict():
                raise Conflict from error
            raise
        if not self._is_made and self._has_conflict():
            raise Conflict

    def change_name(self, update: NameUpdate) -> list[Registration]:
        name, record, removed, updated, added = update
        old = NameValue.from_json(name, self._mirror.value(NAME + name))
        versions, blobs = dict(old.versions), dict[str, tuple[int, Callable[[], np.ndarray]]]()
        for each in removed:
            del versions[each.version]
        versions.update((each.version, each) for each in updated)
        added = [self._with_record(stored, blobs) for stored in added]
        versions.update((each.version, each) for each, *_ in added)
        value = NameValue(record or old.record, versions).to_json()
        self.commit(lambda: Entry({NAME + name: value}, blobs))
        return [self._keep(stored) for stored in added]

    def revise_name(self, update: NameUpdate) -> list[Registration]:
        ((old,), (new,)) = update.removed, update.added
        if not (revised := self._registry.replace(old.serial, new)):
            raise RegistrationRemoved
        return [revised]

    def change_keys(self, put: Collection[KeyRow], deleted: Collection[str]) -> None:
        changed = values.key_values(put) | {KEY + name: "" for name in deleted}
        self.commit(lambda: Entry(changed | {values.HAS_HAD_KEYS: "true"}))

    def commit(self, build: Callable[[], Entry]) -> None:
        """Append the entry that `build` makes of the latest state, and apply it. Be `ordering`."""
        sent: set[tuple[str, int]] = set()
        while True:
            position, last_conflict, last_collection = self._mirror.progress(self._subjects)
            if last_conflict > self._began_at:
                raise Conflict
            changed, blobs = build()
            changed = changed | self._values
            # A `gc` since a blob was sent may have taken it, and one after the entry cannot.
            if unsent := {d: blob for d, blob in blobs.items() if (d, last_collection) not in sent}:
                self.sources.send(unsent, condemned(self._mirror.values(values.COLLECTION)))
                sent.update((digest, last_collection) for digest in unsent)
            elif self._log.append(position + 1, changed):
                break
            else:
                self.follower.catch_up()
        self._is_made = True
        end = position + 1
        self._snapshots_due.append(end)
        run_logged(lambda: self._mirror.apply(position, end, changed, self._log.id_of(end)))

    def _has_conflict(self) -> bool:
        return self._mirror.progress(self._subjects).last_conflict > self._began_at

    def _with_record(
        self, stored: Stored, outgoing: dict[str, tuple[int, Callable[[], np.ndarray]]]
    ) -> Stored:
        """Give a new version its record, and add what the bucket may lack to `outgoing`."""
        registration = stored.registration
        self._subjects.add(CACHE + registration.cache)
        if registration.remote:
            return stored
        definition = from_document(json.loads(stored.definition))
        assert definition
        blobs = PendingBlobs(self._blobs)
        record = VersionRecord.of(registration, definition, blobs)
        held = self._held_by_base(definition) if isinstance(definition, ModelDefinition) else ()
        for digest in record.sizes.keys() - held:
            outgoing[digest] = record.sizes[digest], partial(blobs.load, digest)
        blob = record.to_blob()
        outgoing[blob.digest] = blob.shape[0], blob.load
        remote = RemoteVersion.of(registration, uuid4().hex, blob.digest)
        return stored._replace(registration=replace(registration, remote=remote))

    def _held_by_base(self, definition: ModelDefinition) -> Collection[str]:
        """Return the blobs of an adapter's base, which the bucket keeps while that is unchanged."""
        if not (adapter := definition.source.adapter):
            return ()
        self._subjects.add(NAME + adapter.base)
        base = self._registry.find(adapter.base, adapter.base_version)
        return self.record_of(base).sizes.keys() if base else ()

    def _keep(self, stored: Stored) -> Registration:
        """Put a version that is loaded in place of the stub which its entry has made of it."""
        registration, kept = stored.registration, list[Registration | None]()

        def replace_stub() -> None:
            stub = self._registry.find(registration.name, registration.version)
            if stub and stub.remote == registration.remote:
                is_wanted = stub.is_stub and not registration.is_stub
                kept.append(self._registry.replace(stub.serial, stored) if is_wanted else stub)

        run_logged(replace_stub)  # The bucket has the change, whatever happens to this disk.
        return next(filter(None, kept), replace(registration, serial=0))

    # Starting, and in the background

    def _join(self, max_bytes: int | None) -> None:
        """Check that the store and the bucket belong together, and read the log."""
        self._max_bytes, path = max_bytes, self._directory.path
        with self._directory.write_lock():
            known = identity.read_identity(path)
            if not known and self._directory.holds_anything():
                raise InvalidState(
                    f"{path} holds a store that was not made from {self.bucket.url}: move it in "
                    "with `packwell backup`, and then start with an empty --store"
                )
            if not known:
                bucket_id = layout.set_up(self.bucket)
                self.folder.mkdir(exist_ok=True)
                known = identity.write_identity(path, self.bucket.url, bucket_id)
                self._is_checked = True
            self.identity = known
            self._registry.database.is_replica = True
            self.follower = Follower(self._log, self._mirror, self.folder / "times")
            try:
                if not self._is_checked:
                    self._check_bucket()
                self.follower.catch_up(checks_log=True)
            except Unavailable as error:
                is_known = self._mirror.position and known.url == self.bucket.url
                if not is_known or isinstance(error, AccessDenied):
                    raise
                logging.getLogger("packwell").error("serving what is on this disk: %s", error)

    def _check_bucket(self) -> None:
        try:
            is_same = layout.read_id(self.bucket) == self.identity.bucket_id
        except NotFound:
            is_same = False
        if not is_same:
            raise InvalidState(
                f"{self._directory.path} was made from another bucket than what is at "
                f"{self.bucket.url} now, namely {self.identity.url}: start with an empty --store"
            )
        layout.check_conditional_writes(self.bucket)
        self._is_checked = True

    def _keep_tidy(self) -> None:
        run_logged(self._enforce_limit)
        while True:
            is_last = self._closed.wait(_TIDY_SECONDS)
            run_logged(self._write_snapshots)
            if is_last:
                return
            run_logged(self._remove_released)
            if self.disk.is_due:
                run_logged(self._enforce_limit)

    def _enforce_limit(self) -> None:
        with self._directory.write_lock(frees=True):
            self.disk.enforce()

    def _write_snapshots(self) -> None:
        while self._snapshots_due:
            self._log.write_snapshot(self._snapshots_due[0])
            del self._snapshots_due[0]

    def _remove_released(self) -> None:
        """Delete the sources of what other hosts have replaced or deleted."""
        if released := self._mirror.released_blobs.copy():
            with self._directory.write_lock(frees=True):
                self._mirror.released_blobs -= released
                self._blobs.remove(self._registry.usage.unused_blobs(released))


def condemned(collections: Values) -> set[str]:
    """Return the paths that any `gc` among these subjects may be deleting."""
    return {
        path
        for subject, text in collections.items()
        if text and subject.startswith(values.COLLECTION)
        for path in json.loads(text)
    }
