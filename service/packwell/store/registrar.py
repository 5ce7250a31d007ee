"""Makes the store's changes to registrations. Each is atomic and durable."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, repeat
from typing import Any, NamedTuple

from blake3 import blake3

from packwell.cache import EntrySource
from packwell.cache.sessions import DRY_RUN
from packwell.errors import AlreadyExists, InvalidState, MissingParts, StorageFull, Unavailable
from packwell.graph import Model
from packwell.operators import Source
from packwell.store.blobs import DamagedSource
from packwell.store.caches import Caches
from packwell.store.definitions import (
    Built,
    Definition,
    build_operator,
    describe_tensors,
    restore_operator,
)
from packwell.store.directory import StoreDirectory
from packwell.store.loaded_models import LoadedModels, RegistrationRemoved
from packwell.store.memory_budget import MemoryBudget
from packwell.store.model_loader import AdapterFiles, ModelLoader, is_current
from packwell.store.model_parts import ModelParts
from packwell.store.records import NewVersion, Registered, Registration, Served, check_version
from packwell.store.registry_rows import LOST
from packwell.store.triton_config import TritonConfig

_PROBED_PARTS = 8  # of a file, to find the stored models that are most like it
_SWEPT_AT_ONCE = 1000


class Destination(NamedTuple):
    """Where a change puts a registration. `stamp` is given for one in a model repository."""

    name: str
    version: NewVersion
    cache: str
    create_only: bool = False
    stamp: str | None = None


class Registrar:
    """Orders the writes to the blob store, the caches and the registry.

    Its puts and `delete` need the write lock.
    """

    def __init__(
        self,
        directory: StoreDirectory,
        caches: Caches,
        loader: ModelLoader,
        budget: MemoryBudget | None,
    ) -> None:
        self.directory, self.caches, self.loader = directory, caches, loader
        self.registry, self.blobs, self._budget = directory.registry, loader.blobs, budget
        self.loaded_models = LoadedModels(directory.registry, self.restore, budget)

    def put_operator(
        self,
        to: Destination,
        type: str,
        parameters: Mapping[str, object],
        sources: Mapping[str, Source],
    ) -> Registered:
        def build(entries: EntrySource, *_: object) -> Built:
            return build_operator(type, parameters, sources, entries, self.loader.target)

        def is_identical(old: Registration) -> bool:
            definition = self.registry.definition(old.serial)
            if not definition:
                return True  # Its record was lost. Mending it must work in any cache state.
            if (old.type, definition["tensors"]) != (type, describe_tensors(sources)):
                return False
            # Parameters can be spelt in many ways, and only the operator knows their normal form.
            return bool(json.loads(json.dumps(build(DRY_RUN).definition)) == definition)

        version, old = self.place(to, "operator")
        identical = old is not None and old.cache == to.cache and is_identical(old)
        return self._put(to, version, build, old, identical)

    def put_model(
        self, to: Destination, file: ModelParts, adapter: AdapterFiles | None = None
    ) -> Registered:
        version, old = self.place(to, "model")
        if to.stamp is None and old and old.from_folder:
            to = to._replace(stamp="")  # Matches no file, so the folder has the last word.
        same = old if old and old.cache == to.cache else None
        # A lost record has no digest. Mending it must work in any cache state.
        identical = bool(same and (not same.digest or self.is_same(same, file, adapter)))

        def build(entries: EntrySource, loader: ModelLoader) -> Built:
            # Whoever registers a model again may mean to mend it, and only an import gives all.
            imports = (
                identical and same and not ("replaced" in self._body(same) and self._is_sound(same))
            )
            built = loader.derived(
                file, () if imports else self._models_like(file), adapter, entries
            )
            try:
                return built or loader.imported(file, adapter, entries, limited=not identical)
            except DamagedSource as error:
                if adapter:
                    raise InvalidState(f"the base must be registered again: {error}") from error
                raise MissingParts(f"send the whole file: {error}") from error

        own = file.digest
        digest = (
            blake3(f"{own} {adapter.weights.digest} {adapter.options}".encode()).hexdigest()
            if adapter
            else own
        )
        return self._put(to, version, build, old, identical, digest)

    def place(self, to: Destination, kind: str) -> tuple[int, Registration | None]:
        """The version that a put makes, and the registration that it replaces."""
        found = self.registry.registrations(to.name)
        if found and found[0].kind != kind:
            raise (AlreadyExists if to.create_only else InvalidState)(
                f"the name {to.name!r} is held by the {found[0].kind} of that name; "
                "delete it, or choose another name"
            )
        versions = {each.version: each for each in found}
        highest = max(versions, default=0)
        check_version(
            version := highest + 1 if to.version == "next" else to.version or highest or 1
        )
        if (old := versions.get(version)) and to.create_only:
            raise AlreadyExists(f"{kind} {old.label!r} exists, and the request was only to create")
        return version, old

    def is_same(
        self, old: Registration, file: ModelParts, adapter: AdapterFiles | None = None
    ) -> bool:
        """Whether a model was registered from the same bytes."""
        if "parts" not in (definition := self._body(old)):
            return not adapter and old.digest == blake3(file.whole()).hexdigest()
        own = [definition.get("adapter", {}).get(name) for name in ("options", "weights")]
        given = [adapter.options, adapter.weights.digest] if adapter else [None, None]
        return (definition["parts"], own) == (list(file.digests), given)

    def base_file(self, base: Registration) -> ModelParts:
        if "adapter" in (definition := self.definition(base)):
            raise InvalidState(f"{base.label!r} has an adapter itself, and cannot be a base")
        return ModelParts.stored(self.blobs, definition)

    def upgrade(self, registration: Registration) -> None:
        """Import a model again if an older release stored it. It must not hold the write lock."""
        with suppress(RegistrationRemoved):
            if not is_current(self.definition(registration)):
                self.restore(registration)

    def configure(self, versions: Collection[Registration], config: TritonConfig | None) -> None:
        """Give versions of a model a configuration, or none. It must not hold the write lock."""
        numbers = [each.version for each in versions]
        for old in versions:
            if (fitted := config.fit(old, numbers) if config else {}) != old.config:
                with self.directory.write_lock():
                    current = self.registry.find(old.name, old.version)
                    if current and current.serial == old.serial:
                        self.registry.reissue_serial(current, config=fitted)
                self.loaded_models.synchronize()

    def delete(self, registrations: Collection[Registration]) -> None:
        """Delete registrations, and the blobs that only they use."""
        serials = [registration.serial for registration in registrations]
        tensors = {digest for serial in serials for digest in self.registry.tensors(serial)}
        self.registry.delete(serials)
        self.blobs.remove(self.registry.unused(tensors))
        self.loaded_models.synchronize()

    def definition(self, registration: Registration) -> Definition:
        definition = self.registry.definition(registration.serial)
        if definition is None:
            raise RegistrationRemoved
        if not definition:
            raise InvalidState(LOST)
        return definition

    def restore(self, registration: Registration, target: str | None = None) -> Served:
        """Build a registration from its stored definition, in any cache state."""
        definition = self.definition(registration)
        loader = replace(self.loader, target=target) if target else self.loader
        with self.caches.using(registration.cache) as cache:
            if registration.kind == "model":
                built = loader.restore(definition, cache.restoring())
            else:
                built = restore_operator(definition, self.blobs, cache.restoring(), loader.target)
        try:
            keys = [entry.key for entry in (*built.runner.entries, *built.tables)]
            if built.sources or keys != [use.key for use in registration.uses]:
                registration = self._update_definition(registration, built)
        finally:
            built.release()
        return Served(registration, built.runner)

    def sweep(self) -> None:
        """Remove what a crash has left. Changes wait only for what is found."""
        unfinished, digests = self.blobs.unfinished(), self.blobs.digests()
        pages = (digests[n : n + _SWEPT_AT_ONCE] for n in range(0, len(digests), _SWEPT_AT_ONCE))
        if unused := [digest for page in pages for digest in self.registry.unused(page)]:
            self.registry.audit()  # These files are deleted on its word alone.
        with self.directory.write_lock(frees=True):
            for path in unfinished:
                path.unlink(missing_ok=True)
            self.blobs.remove(self.registry.unused(unused))
            self.caches.sweep()

    def _body(self, registration: Registration) -> Definition:
        return self.registry.definition(registration.serial) or {}

    def _is_sound(self, registration: Registration) -> bool:
        try:
            for digest in self.registry.tensors(registration.serial):
                self.blobs.load(digest)
        except DamagedSource:
            return False
        return True

    def _models_like(self, file: ModelParts) -> Iterator[Definition]:
        step = max(1, len(file.digests) // _PROBED_PARTS)
        serials = self.registry.latest_users(file.digests[::step])
        return filter(None, map(self.registry.definition, serials))

    def _update_definition(self, old: Registration, built: Built) -> Registration:
        """Record how this release builds a model, so that its new entries are kept."""
        # A restore is no look-up, so the hits and misses stay those of the registration.
        changes: dict[str, Any] = {
            "inputs": built.runner.inputs,
            "outputs": built.runner.outputs,
            "parameters": built.definition.get("parameters", {}),
        }
        for kind, uses in built.uses.items():
            hits = chain((use.hit for use in getattr(old, kind)), repeat(True))
            changes[kind] = tuple(use._replace(hit=next(hits)) for use in uses)
        if not self.directory.scratch:
            with suppress(StorageFull), self.directory.write_lock():
                current = self.registry.find(old.name, old.version)
                if current and current.serial == old.serial:
                    if not built.sources:
                        built = replace(built, kept=self.registry.tensors(old.serial))
                    with self._removing_unused(old) as doubtful:
                        return self._commit(replace(current, **changes), built, doubtful)
        return replace(old, **changes)

    def _put(
        self,
        to: Destination,
        version: int,
        build: Callable[[EntrySource, ModelLoader], Built],
        old: Registration | None,
        identical: bool,
        digest: str = "",
    ) -> Registered:
        def store_table(source: Source) -> None:
            doubtful.add(source.digest)
            self.blobs.add([source])

        with (
            self._removing_unused(old) as doubtful,
            self.caches.using(to.cache) as weights,
            (weights.restoring() if identical else weights).transaction() as entries,
        ):
            built = build(entries, replace(self.loader, store_table=store_table))
            runner, uses = built.runner, built.uses
            registration = Registration(
                name=to.name,
                version=version,
                kind="model" if isinstance(runner, Model) else "operator",
                type=built.definition.get("type", "onnx"),
                parameters=json.loads(json.dumps(built.definition.get("parameters", {}))),
                cache=to.cache,
                inputs=runner.inputs,
                outputs=runner.outputs,
                entries=uses["entries"],
                tables=uses["tables"],
                digest=digest,
                stamp=to.stamp,
                config=old.config if old and identical else {},
            )
            if self._budget:
                self._budget.check(registration)
            registration = self._commit(registration, built, doubtful)
        built.release()
        self.loaded_models.synchronize()
        self.loaded_models.add(Served(registration, runner))
        return Registered(old is None, registration)

    @contextmanager
    def _removing_unused(self, old: Registration | None) -> Iterator[set[str]]:
        """Yield the digests of `old`, for more to be added. Afterwards, the unused ones go."""
        doubtful = set(self.registry.tensors(old.serial) if old else ())
        try:
            yield doubtful
        except Unavailable:
            doubtful.clear()  # A commit that failed to sync may yet be found after a restart.
            raise
        finally:
            self.blobs.remove(self.registry.unused(doubtful))

    def _commit(self, registration: Registration, built: Built, doubtful: set[str]) -> Registration:
        """Write the blobs, then the record. A crash in between leaves only files for `sweep`."""
        doubtful.update(digests := {source.digest for source in built.sources})
        self.blobs.add(built.sources)
        return self.registry.put(registration, built.definition, {*digests, *built.kept})
