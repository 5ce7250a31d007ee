"""Makes the store's changes to registrations. Each is atomic and durable."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

from blake3 import blake3

from packwell.cache import EntrySource, WeightsCache
from packwell.cache.sessions import DRY_RUN
from packwell.errors import (
    AlreadyExists,
    InvalidParameter,
    InvalidState,
    MissingParts,
    StorageFull,
    Unavailable,
)
from packwell.models import Model
from packwell.operators import Source
from packwell.store.blobs import DamagedSource
from packwell.store.caches import Caches
from packwell.store.configuration.model_config import ModelConfig
from packwell.store.directory import StoreDirectory
from packwell.store.loading.definitions import (
    Built,
    Definition,
    build_operator,
    describe_tensors,
    restore_operator,
)
from packwell.store.loading.model_loader import AdapterFiles, ModelLoader, is_current
from packwell.store.loading.model_parts import ModelParts
from packwell.store.records import (
    DEFAULT_CACHE,
    Destination,
    Registered,
    Registration,
    Servable,
    Withheld,
    check_version,
)
from packwell.store.registry.name_change import NameChange
from packwell.store.registry.registry import Registry
from packwell.store.registry.rows import LOST
from packwell.store.residency.loaded_models import LoadedModels, RegistrationRemoved
from packwell.store.residency.memory_budget import MemoryBudget

_PROBED_PARTS = 8  # of a file, to find the stored models that are most like it
_SWEPT_AT_ONCE = 1000


class StagedChange(NameChange):
    """A change whose new versions are built, and whose sources and entries are already written."""

    def __init__(self, registry: Registry, name: str, only: Collection[int] | None) -> None:
        super().__init__(registry, name, only)
        self.built: dict[int, Built] = {}
        self.caches: dict[str, WeightsCache] = {}
        self.resources = ExitStack()
        """Holds the caches and their transactions, which fail if the change does."""
        self.maybe_unused: set[str] = set()
        """The blobs to remove afterwards, unless a registration then uses them."""


class Registrar:
    """Orders the writes to the blob store, the caches and the registry.

    `changing` needs the write lock, and so do the puts, which use it.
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
        with self.changing(to.name, [version]) as change:
            self._stage(change, to, version, build, identical)
        return Registered(old is None, change.versions[version])

    def put_model(
        self, to: Destination, file: ModelParts, adapter: AdapterFiles | None = None
    ) -> Registered:
        version, old = self.place(to, "model")
        with self.changing(to.name, [version]) as change:
            own = change.versions.get(-version, old)
            if own and own.from_folder and Withheld.FILE_GONE not in own.withheld:
                to = to._replace(stamp="")  # Matches no file, so the folder has the last word.
            change.claim(version)
            self.stage_model(change, to, version, old, file, adapter)
            change.check_fits([version])
        return Registered(old is None, change.versions[version])

    def override(self, name: str, files: Mapping[int, bytes], config: ModelConfig | None) -> None:
        """Serve these ONNX files in place of a name's versions, which are kept.

        Without `config`, the name's configuration holds for them too.
        """
        _, highest = self.place(Destination(name, None, DEFAULT_CACHE), "model")
        cache = highest.cache if highest else DEFAULT_CACHE
        with self.changing(name) as change:
            before = dict(change.versions)
            change.begin_override(files)
            if config:
                change.configure(config)
            for version, content in sorted(files.items()):
                to, file = Destination(name, version, cache), ModelParts.of(self.blobs, content)
                self.stage_model(change, to, version, before.get(version), file)
            change.check_config()

    def stage_model(
        self,
        change: StagedChange,
        to: Destination,
        version: int,
        old: Registration | None,
        file: ModelParts,
        adapter: AdapterFiles | None = None,
    ) -> None:
        """Build a model, and add it to `change` as a version that takes the place of `old`."""
        same = old if old and old.cache == to.cache else None
        # A lost record has no digest. Mending it must work in any cache state.
        identical = bool(same and (not same.digest or self.is_same(same, file, adapter)))

        def build(entries: EntrySource, loader: ModelLoader) -> Built:
            # Whoever registers a model again may mean to mend it, and only an import gives all.
            imports = (
                identical and same and not ("replaced" in self._body(same) and self._is_sound(same))
            )
            built = loader.derived(
                file, () if imports else self._models_like(file, change), adapter, entries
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
        self._stage(change, to, version, build, identical, digest)

    def ignore_modules(self, change: StagedChange, modules: tuple[str, ...]) -> None:
        """Build a name's adapters again, as restores, with other modules to ignore."""
        adapted = [each for each in change.versions.values() if "adapter" in each.parameters]
        if not adapted:
            raise InvalidParameter(f"{change.name!r} has no adapter, and so no modules to ignore")
        for old in adapted:
            definition = self.definition(old)
            if old.version > 0 and (adapter := AdapterFiles.stored(self.blobs, definition)):
                to = Destination(old.name, old.version, old.cache, stamp=old.stamp)
                file = ModelParts.stored(self.blobs, definition)
                changed = adapter._replace(ignore_modules=modules)
                self.stage_model(change, to, old.version, old, file, changed)
                new = change.versions[old.version]
                change.versions[old.version] = replace(
                    new, withheld=old.withheld, digest=old.digest
                )

    def place(self, to: Destination, kind: str) -> tuple[int, Registration | None]:
        """The version that a put makes, and the registration that it replaces."""
        highest = self.registry.highest(to.name)
        if highest and highest.kind != kind:
            raise (AlreadyExists if to.create_only else InvalidState)(
                f"the name {to.name!r} is held by the {highest.kind} of that name; "
                "delete it, or choose another name"
            )
        number = highest.version if highest else 0
        version = number + 1 if to.version == "next" else to.version or number or 1
        check_version(version)
        old = highest if version == number else self.registry.find(to.name, version)
        if old and to.create_only:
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

    @contextmanager
    def changing(self, name: str, only: Collection[int] | None = None) -> Iterator[StagedChange]:
        """Yield a change to a name, or to `only` some of its versions, and then commit it.

        If the block raises, nothing changes. A crash leaves only files for `sweep`.
        """
        change = StagedChange(self.registry, name, only)
        try:
            with change.resources:
                yield change
                for serial in change.removed:
                    change.maybe_unused.update(self.registry.tensors(serial))
                change.commit()
        except Unavailable:
            change.maybe_unused.clear()  # A commit that failed to sync may yet be found.
            raise
        finally:
            self.blobs.remove(self.registry.unused(change.maybe_unused))
        for built in change.built.values():
            built.release()
        self.loaded_models.synchronize()
        for version, built in change.built.items():
            self.loaded_models.add(Servable(change.versions[version], built.runner))

    def definition(self, registration: Registration) -> Definition:
        definition = self.registry.definition(registration.serial)
        if definition is None:
            raise RegistrationRemoved
        if not definition:
            raise InvalidState(LOST)
        return definition

    def restore(self, registration: Registration, target: str | None = None) -> Servable:
        """Build a registration from its stored definition, in any cache state."""
        definition = self.definition(registration)
        loader = replace(self.loader, target=target) if target else self.loader
        with self.caches.using(registration.cache) as cache:
            if registration.kind == "model":
                built = loader.restore(definition, cache.restoring(), self._models_like)
            else:
                built = restore_operator(definition, self.blobs, cache.restoring(), loader.target)
        try:
            keys = [entry.key for entry in (*built.runner.entries, *built.tables)]
            if built.definition is not definition:
                registration = self._update_definition(registration, built)
            elif keys != [use.key for use in registration.uses]:
                kept = self.registry.tensors(registration.serial)
                registration = self._update_definition(registration, replace(built, kept=kept))
        finally:
            built.release()
        return Servable(registration, built.runner)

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

    def _models_like(
        self, file: ModelParts, change: StagedChange | None = None
    ) -> Iterator[Definition]:
        step = max(1, len(file.digests) // _PROBED_PARTS)
        serials = self.registry.latest_users(file.digests[::step])
        yield from filter(None, map(self.registry.definition, serials))
        if change and change.built:
            yield next(reversed(change.built.values())).definition

    def _update_definition(self, old: Registration, built: Built) -> Registration:
        """Record how this release builds a model, so that its new entries are kept."""
        # A restore is no look-up, so the hits and misses stay those of the registration.
        changes: dict[str, Any] = {
            "inputs": built.runner.inputs,
            "outputs": built.runner.outputs,
            "defaults": built.defaults,
            "parameters": built.definition.get("parameters", {}),
        }
        for kind, uses in built.uses.items():
            hits = chain((use.hit for use in getattr(old, kind)), repeat(True))
            changes[kind] = tuple(use._replace(hit=next(hits)) for use in uses)
        if not self.directory.scratch:
            with suppress(StorageFull), self.directory.write_lock():
                current = self.registry.find(old.name, old.version)
                if current and current.serial == old.serial:
                    with self.changing(old.name, [old.version]) as change:
                        self._store(change, replace(current, **changes), built)
                    return change.versions[old.version]
        return replace(old, **changes)

    def _stage(
        self,
        change: StagedChange,
        to: Destination,
        version: int,
        build: Callable[[EntrySource, ModelLoader], Built],
        identical: bool,
        digest: str = "",
    ) -> None:
        def store_table(source: Source) -> None:
            change.maybe_unused.add(source.digest)
            self.blobs.add([source])

        if to.cache not in change.caches:
            change.caches[to.cache] = change.resources.enter_context(self.caches.using(to.cache))
        weights = change.caches[to.cache]
        with ExitStack() as transaction:
            session = weights.restoring() if identical else weights
            entries = transaction.enter_context(session.transaction())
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
                defaults=built.defaults,
                entries=uses["entries"],
                tables=uses["tables"],
                digest=digest,
                stamp=to.stamp,
            )
            if self._budget:
                self._budget.check(registration)
            self._store(change, registration, built)
            change.built[version] = Built(runner, built.definition)  # Its sources may be large.
            change.resources.enter_context(transaction.pop_all())

    def _store(self, change: StagedChange, registration: Registration, built: Built) -> None:
        """Write a registration's blobs, and add its record to the change."""
        change.maybe_unused.update(digests := {source.digest for source in built.sources})
        self.blobs.add(built.sources)
        change.put(registration, built.definition, {*digests, *built.kept})
