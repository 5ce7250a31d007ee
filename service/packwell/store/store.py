"""`Store`, through which a server or a program uses the store."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import IO, Self

import numpy as np

from packwell.cache.mapping import mapping_count, trim_heap
from packwell.errors import InvalidState, NotFound, StorageFull
from packwell.formats.onnx.stored_file import OnnxFile
from packwell.formats.peft.beside import read_beside
from packwell.formats.peft.files import module_names, read_adapter
from packwell.models.precision import Precision, checked_precision
from packwell.operators import ThreadPool, sources_of
from packwell.progress import Progress, reporting
from packwell.store import adapters
from packwell.store.blobs import BlobStore
from packwell.store.caches import Caches
from packwell.store.catalogue import Catalogue
from packwell.store.configuration.model_config import ModelConfig
from packwell.store.configuration.triton_config import GivenConfig
from packwell.store.directory import StoreDirectory
from packwell.store.loading.model_loader import ModelLoader
from packwell.store.loading.sources import OpenSource
from packwell.store.principals import UNRESTRICTED, Principal
from packwell.store.records import (
    DEFAULT_CACHE,
    Destination,
    NewVersion,
    Registered,
    Registration,
    RegistrationRemoved,
    Scanned,
    Servable,
    Withheld,
    check_name,
    check_version,
)
from packwell.store.registrar import Registrar
from packwell.store.registry import database
from packwell.store.remote.caches import RemoteCaches
from packwell.store.remote.identity import check_has_no_bucket
from packwell.store.remote.replica import Replica
from packwell.store.remote.usage import RemoteUsageLog
from packwell.store.repository import scan
from packwell.store.residency.loaded_models import MOST_MAPPINGS, UNWATCHED, LoadWaits
from packwell.store.residency.memory_budget import MemoryBudget
from packwell.store.tenants.usage_log import UsageLog
from packwell.store.uploads import Uploads
from packwell.store.upstream import retried
from packwell.store.versions import Versions

StrPath = str | os.PathLike[str]


class Store:
    """Named operators and models in one directory. Each worker process opens its own Store.

    `caches`, `catalogue`, `keys`, `uploads`, `usage` and `versions` have the calls on those
    subjects. A call that is made `by` a key has only that key's names, and knows only its weights.
    All methods are thread-safe, and all but `peek` may block. A `read_only` store refuses changes,
    and puts counters and rebuilt entries in `scratch`, by default a private temporary folder.
    With a `memory_budget` in bytes, models load at their first use, and idle ones make room.
    With a `remote`, the directory is a cache of that bucket, of up to `max_store_bytes`.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        read_only: bool = False,
        scratch: StrPath | None = None,
        pool: ThreadPool | None = None,
        target: str | None = None,
        memory_budget: int | MemoryBudget | None = None,
        remote: str | None = None,
        max_store_bytes: int | None = None,
    ) -> None:
        self.budget = (
            MemoryBudget(memory_budget) if isinstance(memory_budget, int) else memory_budget
        )
        self.path = Path(path).absolute()
        self.read_only = read_only
        if not remote:
            check_has_no_bucket(self.path)
        self._directory = directory = StoreDirectory(
            self.path, read_only, Path(scratch).absolute() if scratch else None
        )
        self.replica = replica = Replica(directory, remote, max_store_bytes) if remote else None
        """What keeps it in step with its bucket, if it has one."""
        self.caches: Caches
        self.usage: UsageLog
        if replica:
            directory.upstream = replica
            self.caches = RemoteCaches(directory, replica, self.budget)
            self.usage = RemoteUsageLog(replica, directory.registry.mirror)
        else:
            self.caches = Caches(directory, self.budget)
            self.usage = UsageLog(directory.scratch or self.path)
        loader = ModelLoader(BlobStore(directory.sources, directory.upstream), pool, target)
        self.registrar = Registrar(self._directory, self.caches, loader, self.budget)
        """Only the store's own `maintenance` uses it from outside this class."""
        self._registry = self._directory.registry
        self._loaded = self.registrar.loaded_models
        self.catalogue = Catalogue(self._registry, self._loaded, self.budget)
        self.uploads, self.versions = Uploads(self.registrar), Versions(self.registrar)
        self.keys = self.registrar.keys
        self.load_counts = self._loaded.counts
        """This process's "loads", and its "evictions" for want of mappings."""
        self._refreshed = -1
        if replica:
            replica.start(self.registrar.unused_files.remove_all)

    @staticmethod
    def exists(path: StrPath) -> bool:
        """Return whether a folder holds a store."""
        return Path(path, database.FILE).exists()

    def peek(self, name: str, version: int | None = None) -> Servable | None:
        """Answer as `get` would, if that takes no work. It never blocks or raises."""
        return self._loaded.peek(name, version)

    def get(self, name: str, version: int | None = None) -> Servable:
        """Return what is served under a name, by default its default version."""
        return self._loaded.get(name, version)

    def running(
        self, name: str, version: int | None = None, waits: LoadWaits = UNWATCHED
    ) -> AbstractContextManager[Servable]:
        """Yield what `get` returns, which no budget evicts meanwhile.

        Within such a block, another must not wait for room: its `waits.lacks_room` must raise.
        """
        return self._loaded.running(name, version, waits)

    def registrations(
        self,
        kind: str | None = None,
        name: str | None = None,
        *,
        after: str = "",
        limit: int | None = None,
        by: Principal = UNRESTRICTED,
    ) -> list[Registration]:
        """List by name and version, loading nothing. An unknown `name` is NotFound.

        A page has all versions of the `limit` names that follow `after`.
        """
        if name is not None:
            _check_visible(name, kind, by)
            found = self._directory.upstream.looking_first(lambda: self._registry.named(name, kind))
        elif by.patterns is None:
            found = self._registry.registrations(None, kind, after, limit)
        else:
            found = self._registry.matching(by.patterns, kind, after, limit)
        return [self._loaded.with_failure(each).seen_by(by) for each in found]

    def registration(
        self,
        name: str,
        version: int | None = None,
        *,
        kind: str | None = None,
        by: Principal = UNRESTRICTED,
    ) -> Registration:
        """Describe one version, by default the one that would answer, and load nothing."""
        _check_visible(name, kind, by)

        def find() -> Registration:
            if version is None:
                return self._registry.default_version(name, kind)
            return self._registry.named(name, kind, version)[0]

        return self._loaded.with_failure(self._directory.upstream.looking_first(find)).seen_by(by)

    def states(self) -> Counter[tuple[str, str]]:
        """Count the registrations of each `kind` and `state`, without listing them."""
        totals = self._registry.usage.totals()
        pairs = product(("operator", "model"), ("ready", "unloaded", "failed"))
        counts = Counter({(kind, state): totals[f"{kind} {state}"] for kind, state in pairs})
        counts["model", "ready"] += self._registry.mirror.deferred_count()
        for failed in self._loaded.failed():
            counts[failed.kind, "ready"] -= 1
            counts[failed.kind, "failed"] += 1
        return counts

    @retried
    def put_operator(
        self,
        name: str,
        type: str,
        parameters: Mapping[str, object],
        tensors: Mapping[str, np.ndarray],
        *,
        cache: str = DEFAULT_CACHE,
        create_only: bool = False,
        by: Principal = UNRESTRICTED,
    ) -> Registered:
        """Register an operator of a `type`, or replace the one of that name."""
        check_name(name)
        self._directory.check_writable()
        sources = sources_of(type, tensors, parameters)
        to = Destination(name, 1, cache, create_only, by=by)
        with self.registrar.locked_for(by, name):
            return self.registrar.put_operator(to, type, parameters, sources)

    def put_model(
        self,
        name: str,
        content: bytes | Path | IO[bytes],
        *,
        cache: str = DEFAULT_CACHE,
        version: NewVersion = None,
        create_only: bool = False,
        precision: Precision | None = None,
        keep: int | None = None,
        by: Principal = UNRESTRICTED,
    ) -> Registered:
        """Register an ONNX file, or the `Path` of a Hugging Face folder.

        Without `version` it replaces the highest, or becomes 1. If it replaces the same weights,
        their adapters take its `precision`.
        """
        to = Destination(name, version, cache, create_only, keep=keep, by=by)
        return self.uploads.put_model(to, content, precision)

    @retried
    def put_adapter(
        self,
        name: str,
        adapter: StrPath | tuple[bytes, bytes],
        *,
        base: str | None = None,
        base_version: int | None = None,
        ignore_modules: Collection[str] = (),
        beside: Mapping[str, bytes] = {},
        allow_other_base: bool = False,
        precision: Precision | None = None,
        cache: str | None = None,
        version: NewVersion = None,
        create_only: bool = False,
        keep: int | None = None,
        by: Principal = UNRESTRICTED,
    ) -> Registered:
        """Register a model with an adapter: its folder, or its configuration and its weights.

        With the latter, `beside` has its folder's other files, such as a tokenizer.
        By default the base is the one that the adapter names, and the cache is the base's. The
        base must have all of the adapter's modules, but for the `ignore_modules`, and any
        `precision` that is given.
        """
        check_name(name)
        check_version(version)
        self._directory.check_writable()
        if not isinstance(adapter, tuple):
            folder = Path(adapter)
            adapter, beside = read_adapter(folder), read_beside(folder)
        request = adapters.AdapterRequest(
            self.registrar,
            *adapter,
            base,
            base_version,
            ignore_modules,
            beside=beside,
            allow_other_base=allow_other_base,
            precision=precision,
            by=by,
        )
        with self.registrar.locked_for(by, name):
            stored_base = request.base()
            cache = cache or stored_base.cache
            to = Destination(name, version, cache, create_only, keep=keep, by=by)
            return self.registrar.put_model(to, request.on(stored_base))

    def onnx_file(self, name: str, version: int | None = None) -> bytes:
        """Return a model's file, byte for byte as it was registered."""
        registration = self._registry.named(name, "model", version)[-1]
        if "adapter" in registration.parameters:
            raise InvalidState(
                f"model {registration.label!r} is an adapter on a base, and no ONNX file holds "
                "both: use the adapter's folder with the base's file, or merge them with PEFT"
            )
        try:
            file = self.registrar.definitions.source(registration).files
        except RegistrationRemoved:
            return self.onnx_file(name, version)  # It was replaced meanwhile.
        if not isinstance(file, OnnxFile):
            raise InvalidState(f"model {registration.label!r} came as a folder, with no ONNX file")
        return file.content()

    @retried
    def delete(
        self,
        name: str,
        *,
        kind: str | None = None,
        version: int | None = None,
        among: Collection[int] | None = None,
        by: Principal = UNRESTRICTED,
    ) -> list[int]:
        """Delete one version or all, and return their numbers. Runs that are under way finish.

        If any of them is not `among` those that are given, none is deleted.
        """
        check_name(name)
        by.check_owns(name, kind)
        with self.registrar.locked_for(by, name, frees=True):
            found = self._registry.named(name, kind, version)
            if among is not None and (others := {each.version for each in found} - set(among)):
                raise InvalidState(f"{name!r} also has version {max(others)}, so none was deleted")
            with self.registrar.changing(name, [each.version for each in found]) as change:
                # A version that a `load` has set aside is not listed, so nobody can have meant it.
                if version is None or not change.uncover(version):
                    _check_not_promoted(name, version, change.record.promoted)
                    change.delete(each.version for each in found)
        return [each.version for each in found]

    @retried
    def load(
        self,
        name: str,
        config: ModelConfig | None = None,
        *,
        ignore_modules: Collection[str] | None = None,
    ) -> None:
        """Serve a name's own versions again, and retry any that failed.

        `config` replaces the name's configuration, and `ignore_modules` those that its adapters
        ignore. If either does not hold, nothing changes.
        """
        frees = not config and ignore_modules is None
        with self.registrar.locked_for(UNRESTRICTED, name, frees=frees):
            self._registry.named(name, "model" if config else None)
            with self.registrar.changing(name) as change:
                change.end_override()
                change.withhold(change.versions, Withheld.UNLOADED, False)
                if ignore_modules is not None:
                    self.registrar.ignore_modules(change, module_names(ignore_modules))
                if config:
                    change.configure(config)
                    change.check_config()
                change.check_serves()
        self._loaded.forget_failures(each.serial for each in change.versions.values())
        for registration in change.versions.values():
            if self._registry.is_preloaded(registration):
                self.get(name, registration.version)

    @retried
    def load_files(
        self,
        name: str,
        files: Mapping[int, bytes],
        config: ModelConfig | None = None,
        precision: Precision | None = None,
    ) -> None:
        """Serve these ONNX files, by version, in place of a name's own, until the next `load`."""
        check_name(name)
        precision = checked_precision(precision)

        def open_file(content: bytes) -> OpenSource:
            return OpenSource.of_onnx(self.registrar.blobs, content).with_precision(precision)

        sources = {version: partial(open_file, content) for version, content in files.items()}
        with self.registrar.locked_for(UNRESTRICTED, name):
            self.registrar.override(name, sources, config)

    @retried
    def unload(self, name: str) -> None:
        """Stop serving a name and free its memory, but keep it registered."""
        with self.registrar.locked_for(UNRESTRICTED, name, frees=True):
            self._registry.named(name)
            with self.registrar.changing(name) as change:
                change.withhold(change.versions, Withheld.UNLOADED)

    def sync_models(
        self,
        path: StrPath,
        *,
        only: str | None = None,
        progress: Progress | None = None,
        config: GivenConfig | None = None,
    ) -> list[Scanned]:
        """Make the models that came from a folder agree with it. A bad model stops no other.

        `config` is a configuration that came with a request, to be used in place of their own.
        """
        if self.replica:
            raise InvalidState("a store with a remote takes no model folder: push its models")
        if only is not None:
            check_name(only)
        return scan.sync(self.registrar, Path(path), only, progress, config)

    def restore_all(self, progress: Progress | None = None) -> list[Registration]:
        """Restore each name's default version, and the configured ones. Return those that failed.

        Under a budget it restores none, and it stops before mappings run short.
        """
        every = [] if self.budget else self.catalogue.on_disk()
        loaded = list(filter(self._registry.is_preloaded, every))
        for registration in reporting(loaded, progress, lambda each: each.label):
            with suppress(NotFound, InvalidState, StorageFull):  # Deleted, or kept as its failure.
                if mapping_count() + len(registration.uses) <= MOST_MAPPINGS:
                    self.get(registration.name, registration.version)
        if not self.read_only:
            self.registrar.unused_files.sweep()
        trim_heap()
        return [] if self.budget else [each for each in self.catalogue.on_disk() if each.failure]

    def refresh(self) -> bool:
        """Free what other workers have deleted, replaced or evicted. Call it now and then.

        Return whether there was anything to do.
        """
        has_evicted = self._loaded.has_evicted
        self._loaded.drop_evicted()
        if self._registry.published[0] == self._refreshed and not self._loaded.has_garbage:
            return has_evicted
        self._refreshed, _ = self._loaded.synchronize()
        if self._loaded.stale:  # A writer is about to commit, or has died just before that.
            self._registry.database.publish_generation()
        self.caches.forget_deleted()
        self._loaded.collect_garbage()
        trim_heap()
        return True

    def close(self) -> None:
        """Close the store's files. What has been loaded goes on running."""
        self._loaded.clear()
        self.caches.close()
        self.usage.close()
        self._directory.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_visible(name: str, kind: str | None, by: Principal) -> None:
    check_name(name)
    by.check_sees(name, kind)


def _check_not_promoted(name: str, version: int | None, promoted: int | None) -> None:
    if version and version == promoted:
        raise InvalidState(
            f"version {version} is the default of {name!r}: promote another one first, "
            "or delete the whole model"
        )
