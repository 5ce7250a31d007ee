"""Builds a store offline, for the CPU targets that will serve it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packwell.cache import CacheStats
from packwell.cache.weights_cache import check_finalization
from packwell.errors import Error, InvalidState
from packwell.models import Model
from packwell.operators import target_name
from packwell.operators.process import compile_runtime, with_extensions
from packwell.progress import Progress, reporting
from packwell.store.records import Registration, Scanned, Withheld
from packwell.store.repository import folder_files
from packwell.store.store import Store


@dataclass(frozen=True)
class Packed:
    """What `pack` did with each model, and the targets and caches that the store now has."""

    models: list[Scanned]
    targets: tuple[str, ...]
    caches: dict[str, CacheStats]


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
        store.registrar.unused_files.sweep()
        stats = store.caches.seal()
        store.registrar.directory.seal()
    return Packed(scanned, names, stats)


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
