"""Copies a store that may be in use into a bucket, in the form that hosts can serve."""

import json
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from uuid import uuid4

from blake3 import blake3

from packwell.cache.disk import locked, sync
from packwell.errors import InvalidState
from packwell.operators import Source
from packwell.progress import Progress, reporting
from packwell.store.blobs import PendingBlobs
from packwell.store.loading.version_record import VersionRecord
from packwell.store.records import Registration, RegistrationRemoved, RemoteVersion
from packwell.store.registrar import Registrar
from packwell.store.registry import values
from packwell.store.registry.rows import KeyRow
from packwell.store.registry.values import CACHE, COLLECTION, NAME, CacheValue, NameValue, Values
from packwell.store.remote import layout
from packwell.store.remote.bucket import Bucket
from packwell.store.remote.caches import fixed_blob
from packwell.store.remote.log import Log
from packwell.store.remote.replica import condemned
from packwell.store.remote.sources import BucketSources, Outgoing
from packwell.store.remote.usage import BucketUsage
from packwell.store.tenants.usage_log import UsageLog

_BACKUP = "backup"
"""The subject that says which store a bucket is the copy of, and what that copy held."""
_ID_FILE = "id"


class BackedUp(NamedTuple):
    """How many versions and operators the copy has, and the bytes of sources that were sent."""

    versions: int
    sent_bytes: int


def send_backup(
    registrar: Registrar, usage: UsageLog, url: str, progress: Progress | None = None
) -> BackedUp:
    """Make the bucket hold what the store did at one moment. Until then it holds the last copy."""
    with closing(Bucket(url)) as bucket:
        layout.set_up(bucket)
        backup = _Backup(registrar, bucket)
        result = backup.run(progress)
        for hour in usage.hours():
            BucketUsage(bucket).send(backup.store_id, hour, usage.rows_of(hour))
        return result


def _content_digest(state: Values) -> str:
    """Hash all that users have set, by which a copy is known to be as its backup left it."""
    own = {s: text for s, text in state.items() if text and not s.startswith((_BACKUP, COLLECTION))}
    return blake3(json.dumps(own, sort_keys=True).encode()).hexdigest()


class _Backup:
    """Sends most sources while changes go on, and holds those up only for the last few."""

    def __init__(self, registrar: Registrar, bucket: Bucket) -> None:
        self._registrar, self._registry, self._url = registrar, registrar.registry, bucket.url
        self._log, self._sources = Log(bucket), BucketSources(bucket)
        self.store_id = _store_id(registrar)
        self._remotes: dict[int, RemoteVersion] = {}  # by serial, once their sources are sent
        self._safe: set[str] = set()  # the blobs that the bucket is known to have
        self._sent_bytes = 0

    def run(self, progress: Progress | None) -> BackedUp:
        while True:
            position, old = self._log.newer_than(0)
            self._check_is_ours(old)
            self._condemned = condemned(old)
            present = (d for d, each in self._sources.listed() if each.path not in self._condemned)
            self._remotes, self._safe = {}, set(present)
            for each in reporting(self._registry.registrations(), progress, lambda r: r.label):
                with suppress(RegistrationRemoved, InvalidState):  # It is tried again below.
                    self._sent_version(each)
            directory = self._registrar.directory
            with nullcontext() if directory.scratch else directory.write_lock(frees=True):
                new, versions = self._state()
                own = {"store": self.store_id, "generation": self._registry.published[0]}
            new[_BACKUP] = json.dumps(own | {"digest": _content_digest(new)})
            changed = {s: text for s, text in new.items() if old.get(s) != text}
            changed |= {
                s: "" for s in old.keys() - new.keys() if old[s] and not s.startswith(COLLECTION)
            }
            if not changed or self._log.append(position + 1, changed):  # Or else `gc` came between.
                if changed:
                    self._log.write_snapshot(position + 1)
                return BackedUp(versions, self._sent_bytes)

    def _check_is_ours(self, state: Values) -> None:
        """Refuse a bucket of which a backup would undo anything."""
        last = json.loads(state.get(_BACKUP) or "{}")
        if not last and not any(subject.startswith((NAME, values.KEY)) for subject in state):
            return
        if last.get("store") != self.store_id:
            what = "is another's"
        elif last["digest"] != _content_digest(state):
            what = "has been changed by hosts"
        elif last["generation"] > self._registry.published[0]:
            what = "is newer than this one"
        else:
            return
        raise InvalidState(
            f"the store at {self._url} {what}, and a backup would replace it: choose a new URL"
        )

    def _state(self) -> tuple[Values, int]:
        """Return all of the store as values, and its number of versions. Hold the write lock."""
        registry, state, count = self._registry, Values(), 0
        for name in registry.usage.names():
            versions = {r.version: self._sent_version(r) for r in registry.stored_versions(name)}
            state[NAME + name] = NameValue(registry.name_record(name), versions).to_json()
            count += len(versions)
        for name, folder in registry.caches.folders().items():
            state[CACHE + name] = self._sent_cache(name, folder).to_json()
        keys = self._registrar.keys
        rows = (KeyRow(k.name, k.token_hash, k.rights.model_dump_json()) for k in keys.page())
        state |= values.key_values(rows)
        if keys.find(None).has_had_keys:
            state[values.HAS_HAD_KEYS] = "true"
        return state, count

    def _sent_version(self, registration: Registration) -> Registration:
        """Send a version's sources and its record, and return it with the digest of that."""
        if registration.serial not in self._remotes:
            blobs = PendingBlobs(self._registrar.blobs)
            try:
                definition = self._registrar.definitions.read(registration, blobs)
                record = VersionRecord.of(registration, definition, blobs)
                blob = record.to_blob()
                sizes = record.sizes.items()
                self._send({d: (size, partial(blobs.load, d)) for d, size in sizes}, blob)
            except InvalidState as error:
                raise InvalidState(
                    f"{registration.label!r} cannot be backed up, so push it again or delete it: "
                    f"{error}"
                ) from error
            remote = RemoteVersion.of(registration, str(registration.serial), blob.digest)
            self._remotes[registration.serial] = remote
        return replace(registration, remote=self._remotes[registration.serial])

    def _sent_cache(self, name: str, folder: str) -> CacheValue:
        with self._registrar.caches.using(name) as cache:
            stats = cache.stats()
            value = CacheValue(folder, stats.state, stats.max_bytes)
            if stats.state != "soft":
                return value
            blob = fixed_blob({entry.key: entry.bytes for entry in cache.entries()})
        self._send({}, blob)
        return value._replace(fixed=blob.digest)

    def _send(self, blobs: Outgoing, last: Source) -> None:
        every = {**blobs, last.digest: (last.shape[0], last.load)}
        unsent = {digest: blob for digest, blob in every.items() if digest not in self._safe}
        self._sent_bytes += self._sources.send(unsent, self._condemned)
        self._safe.update(unsent)


def _store_id(registrar: Registrar) -> str:
    """Return a store's id, which it gets at its first backup. A read-only one may have none."""
    directory = registrar.directory
    file = directory.path / _ID_FILE
    if not file.exists() and directory.scratch:
        return blake3(" ".join(registrar.registry.caches.folders().values()).encode()).hexdigest(16)
    with locked(directory.path):
        if not (file.exists() and file.read_text()):
            file.write_text(uuid4().hex)
            sync(file)
        return f"{file.read_text()}-{file.stat().st_ino}"  # A copy of the store is another.
