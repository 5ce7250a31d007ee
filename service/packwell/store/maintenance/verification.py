"""Checks a whole store against its checksums, and mends what can be."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from packwell.cache.weights_cache import INDEX_FILE
from packwell.errors import Error, InvalidParameter, InvalidState, TooLarge, UnsupportedParameter
from packwell.progress import Progress, reporting
from packwell.store.blobs import DamagedSource, PendingBlobs
from packwell.store.records import Registration, RegistrationRemoved
from packwell.store.registrar import Registrar
from packwell.store.registry.database import FILE
from packwell.store.store import Store


@dataclass(frozen=True)
class Finding:
    """One damaged thing that `verify` found."""

    cache: str
    kind: str
    """One of "entry", "source", "record" and "index", or "model" for one that is now refused."""
    key: str
    """The entry's key, the source tensor's digest, or the name of the database's file."""
    reason: str
    users: tuple[str, ...]
    repaired: bool


def verify(
    store: Store, cache: str | None = None, *, progress: Progress | None = None
) -> list[Finding]:
    """Check every record, entry and source against its checksum, and mend what can be.

    A damaged source or a lost record is mended by registering the same operator or model again.
    """
    findings = _verify_records(store)
    for name in store.caches.names() if cache is None else [cache]:
        findings += _verify_imports(store, name)
        registrations = [each for each in store.catalogue.on_disk() if each.cache == name]
        try:
            findings += _verify_entries(store, name, registrations)
        except InvalidState as error:
            findings.append(Finding(name, "index", INDEX_FILE, str(error), (), False))
        findings += _verify_sources(store, name, registrations, progress)
    return findings


def _verify_records(store: Store) -> list[Finding]:
    """Report the repairs since the store was opened, and the records that are past repair."""

    def finding(registration: Registration | None, reason: str, repaired: bool) -> Finding:
        cache, users = (registration.cache, (registration.label,)) if registration else ("", ())
        return Finding(cache, "record", FILE, reason, users, repaired)

    registry = store.registrar.registry
    registry.database.audit()
    mended = [each for repair in registry.database.repairs for each in repair or (None,)]
    registry.database.repairs.clear()
    lost = [
        each
        for each in store.catalogue.on_disk()
        if _is_lost(store, each) or _has_lost_config(each)
    ]
    return [
        *(finding(each, "damaged", not store.read_only) for each in mended),
        *(finding(each, each.reason, False) for each in lost),
    ]


def _verify_imports(store: Store, cache: str) -> Iterator[Finding]:
    """Import again the models of an older release, and report those that are now refused."""
    for model in (r for r in store.catalogue.on_disk() if (r.kind, r.cache) == ("model", cache)):
        try:
            store.registrar.upgrade(model)
        except (InvalidParameter, TooLarge, UnsupportedParameter) as error:
            yield Finding(cache, "model", model.digest, str(error), (model.label,), False)
        except InvalidState:
            continue  # It is damaged, which the other checks report.


def _is_lost(store: Store, registration: Registration) -> bool:
    return store.registrar.definitions.is_lost(registration)


def _has_lost_config(registration: Registration) -> bool:
    return bool(registration.config and registration.config.is_lost)


def _verify_entries(store: Store, name: str, registrations: list[Registration]) -> list[Finding]:
    """Check a cache's packed files, and pack again those that a registration needs."""
    with store.caches.using(name) as cache:
        found = cache.verify()
    users: dict[str, list[Registration]] = {damage.key: [] for damage in found}
    lost = set()
    for registration in registrations:
        if keys := users.keys() & {entry.key for entry in registration.uses}:
            for key in keys:
                users[key].append(registration)
            try:
                _rebuild(store, registration)
            except Error:
                lost |= keys
    with store.caches.using(name) as cache:
        # What is still bad has no user, or is for another CPU, which will pack it when it needs it.
        remaining = [damage for damage in cache.verify() if damage.key not in lost] if found else []
        if not store.read_only:
            for damage in remaining:
                cache.discard(damage)
    return [
        Finding(
            name,
            "entry",
            damage.key,
            damage.reason,
            tuple(user.label for user in users[damage.key]),
            repaired=damage.key not in lost and not (store.read_only and damage in remaining),
        )
        for damage in found
    ]


def _rebuild(store: Store, registration: Registration) -> None:
    """Pack a registration's damaged entries again, and have every worker map the new files."""
    registrar = store.registrar
    with suppress(RegistrationRemoved):
        registrar.restore(registration)
        if not store.read_only:
            with registrar.directory.write_lock():
                if current := registrar.registry.find(registration.name, registration.version):
                    registrar.registry.replace(current.serial, registrar.registry.stored(current))


def _verify_sources(
    store: Store, name: str, registrations: list[Registration], progress: Progress | None
) -> list[Finding]:
    """Check each blob that these registrations need."""
    registry = store.registrar.registry
    users = defaultdict(list)
    for registration in registrations:
        for digest in registry.blobs(registration.serial):
            users[digest].append(registration.label)
    findings = []
    for digest in reporting(list(users), progress, lambda digest: users[digest][0]):
        try:
            store.registrar.blobs.load(digest)
        except DamagedSource as error:
            if not registry.usage.unused_blobs([digest]):  # Else its users were deleted meanwhile.
                is_mended = _fetch_again(store.registrar, digest)
                findings.append(
                    Finding(name, "source", digest, str(error), tuple(users[digest]), is_mended)
                )
    return findings


def _fetch_again(registrar: Registrar, digest: str) -> bool:
    """Replace a damaged source from the bucket, and return whether there is one that has it."""
    blobs = PendingBlobs(registrar.blobs)
    try:
        blobs.load(digest)
    except DamagedSource:
        return False
    with registrar.directory.write_lock():
        blobs.store([digest])
    return True
