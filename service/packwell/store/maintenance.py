"""Work on a whole store, for the command line: verifying it, filling it, and packing it."""

import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from packwell.cache import CacheStats
from packwell.cache.disk import sync
from packwell.cache.weights_cache import INDEX_FILE, check_finalization
from packwell.errors import (
    Error,
    InvalidParameter,
    InvalidState,
    TooLarge,
    Unavailable,
    UnsupportedParameter,
)
from packwell.formats.contents import read_folder
from packwell.models import Model
from packwell.models.precision import Precision, checked_precision
from packwell.operators import target_name
from packwell.operators.process import compile_runtime, with_extensions
from packwell.progress import Progress, reporting
from packwell.store.adapters import follow_base
from packwell.store.blobs import DamagedSource, PendingBlobs
from packwell.store.loading.sources import OpenSource
from packwell.store.principals import UNRESTRICTED
from packwell.store.records import (
    DEFAULT_CACHE,
    Destination,
    Registered,
    Registration,
    RegistrationRemoved,
    Scanned,
    Withheld,
    check_name,
)
from packwell.store.registrar import Registrar
from packwell.store.registry.database import FILE
from packwell.store.remote.backup import BackedUp, send_backup
from packwell.store.remote.restore import restore_into
from packwell.store.repository import folder_files, folder_options
from packwell.store.store import Store
from packwell.store.upstream import retried

_MOST_PROVIDED = 8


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


@dataclass(frozen=True)
class Packed:
    """What `pack` did with each model, and the targets and caches that the store now has."""

    models: list[Scanned]
    targets: tuple[str, ...]
    caches: dict[str, CacheStats]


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


def pack(
    path: str | os.PathLike[str],
    models: str | os.PathLike[str] | None,
    *,
    finalize: str | None = None,
    targets: Sequence[str] = (),
    progress: Progress | None = None,
) -> Packed:
    """Register a folder's models, and pack and compile all that the store holds for each target."""
    if finalize is not None:
        check_finalization(finalize)
    names = tuple(dict.fromkeys(map(target_name, targets))) or (target_name(),)
    with Store(path, target=names[0]) as store:
        scanned = [] if models is None else store.sync_models(Path(models), progress=progress)
        if failures := [(each.path or each.name, each.error) for each in scanned if each.error]:
            raise type(failures[0][1])("\n".join(f"{file}: {error}" for file, error in failures))
        if models is not None and not finalize:  # Finalizing would make the deletion a loss.
            _delete_versions_without_files(store)
        steps = [
            (each, target) for target in with_extensions(names) for each in store.registrations()
        ]
        for registration, target in reporting(steps, progress, lambda s: f"{s[0].label} {s[1]}"):
            _pack_for(store, registration, target)
        compile_runtime()
        for name in store.caches.names():
            if finalize:
                store.caches.finalize(name, finalize)
        store.registrar.sweep()
        stats = store.caches.seal()
        store.registrar.directory.seal()
    return Packed(scanned, names, stats)


def back_up(store: Store, url: str, *, progress: Progress | None = None) -> BackedUp:
    """Copy a store, which may be in use, to a bucket. Only what that lacks is sent."""
    return send_backup(store.registrar, store.usage, url, progress)


def restore(url: str, path: Path, *, progress: Progress | None = None) -> int:
    """Make a new store of what a bucket holds, and return its number of versions.

    It is built in a hidden folder, so that a failure leaves no store with only a part.
    """
    path.mkdir(parents=True, exist_ok=True)
    if found := {each.name for each in path.iterdir()} - {"lost+found"}:
        raise InvalidState(
            f"{path} is not empty: it has {min(found)}, and a restore replaces nothing"
        )
    with tempfile.TemporaryDirectory(prefix=".restoring-", dir=path) as staging:
        with Store(staging) as store:
            count = restore_into(store.registrar, store.usage, url, progress)
        for each in sorted(Path(staging).iterdir(), key=lambda each: each.name == FILE):
            each.rename(path / each.name)
    sync(path)
    return count


def provide(
    path: str | os.PathLike[str],
    sources: Mapping[str, str],
    *,
    read_only: bool = False,
    precision: str | None = None,
    remote: str | None = None,
) -> None:
    """Add each source as its name's next version, unless it is the highest or was provided before.

    So no files are replaced, and a restart undoes no push. A name that is stored also does without
    a download that fails. A stored version keeps its precision, unless `precision` or its folder's
    options name another.
    """
    checked_precision(precision)
    with Store(path, read_only=read_only, remote=remote) as store:
        for name, source in sources.items():
            check_name(name)
            try:
                opened = _open_source(store, source)
            except Unavailable:
                if store.catalogue.versions(name):
                    continue
                raise
            given = precision or _precision_in(Path(source))
            if put := _provide(store, name, opened, given):
                follow_base(store.registrar, put.registration)
            elif not _is_highest(store, name, opened):
                logging.getLogger("packwell").warning(
                    "%s has had %s before, and keeps its later version: `packwell rollback` "
                    "goes back",
                    name,
                    source,
                )
            if not read_only:
                _note_provided(store.registrar, name, opened.digest)


@retried
def _provide(store: Store, name: str, opened: OpenSource, given: str | None) -> Registered | None:
    registrar, precision = store.registrar, checked_precision(given)

    def destination() -> Destination | None:
        last = store.registrations("model", name)[-1] if store.catalogue.versions(name) else None
        provided = registrar.registry.name_record(name).provided
        # During a rollout, a host with the earlier files may restart after one with the new.
        is_known = opened.digest in (provided if store.replica else provided[-1:])
        is_narrowed_anew = given and last and precision != last.precision
        if is_known and not is_narrowed_anew:
            return None
        if last and _has_files(registrar, last, opened):
            return Destination(name, last.version, last.cache) if is_narrowed_anew else None
        return (
            None if is_known else Destination(name, "next", last.cache if last else DEFAULT_CACHE)
        )

    if not destination():
        return None
    blobs = dict(opened.blobs.sources)
    try:
        with registrar.locked_for(UNRESTRICTED, name):
            to = destination()  # Another host may have been quicker.
            return registrar.put_model(to, opened.with_precision(precision)) if to else None
    finally:
        opened.blobs.sources.update(blobs)  # for another try


@retried
def _note_provided(registrar: Registrar, name: str, digest: str) -> None:
    if digest not in registrar.registry.name_record(name).provided[-1:]:
        with registrar.locked_for(UNRESTRICTED, name), registrar.changing(name, ()) as change:
            earlier = [each for each in change.record.provided if each != digest]
            change.record = replace(change.record, provided=(*earlier, digest)[-_MOST_PROVIDED:])


def _is_highest(store: Store, name: str, opened: OpenSource) -> bool:
    """Return whether the highest version has these files. It asks no bucket, which may be down."""
    last = store.registrations(name=name)[-1]
    return last.digest == opened.with_precision(last.precision).digest


def _has_files(registrar: Registrar, model: Registration, opened: OpenSource) -> bool:
    return registrar.definitions.has_source(model, opened.with_precision(model.precision))


def _precision_in(folder: Path) -> Precision | None:
    return folder_options.whole_model_precision(folder) if folder.is_dir() else None


def _open_source(store: Store, source: str) -> OpenSource:
    if Path(source).is_file():
        return OpenSource.of_onnx(store.registrar.blobs, folder_files.read(Path(source))[0])
    return OpenSource.of_contents(store.registrar.blobs, read_folder(source))


def _delete_versions_without_files(store: Store) -> None:
    for each in store.registrations():
        is_gone = Withheld.FILE_GONE in each.withheld and each.promoted != each.version
        if is_gone and folder_files.could_bring_back(store.registrar, each):
            store.delete(each.name, version=each.version)


def _pack_for(store: Store, registration: Registration, target: str) -> None:
    # Look it up anew: packing for an earlier target may have revised the registration.
    if current := store.registrar.registry.find(registration.name, registration.version):
        try:
            runner = store.registrar.restore(current, target).runner
        except Error as error:
            raise InvalidState(f"{current.label!r} cannot be packed: {error}") from error
        if isinstance(runner, Model):
            runner.precompile()
