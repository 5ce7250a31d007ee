"""Makes the store's changes to registrations. Each is atomic and durable."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from packwell.cache import EntrySource, WeightsCache
from packwell.cache.sessions import DRY_RUN, release_all
from packwell.errors import (
    AlreadyExists,
    InvalidParameter,
    InvalidState,
    MissingParts,
    StorageFull,
    Unavailable,
)
from packwell.models import Model
from packwell.operators import Operator, Source
from packwell.store.blobs import DamagedSource, PendingBlobs
from packwell.store.caches import Caches
from packwell.store.configuration.model_config import ModelConfig
from packwell.store.directory import StoreDirectory
from packwell.store.loading.definitions import (
    Definition,
    ModelDefinition,
    OperatorDefinition,
    to_json,
)
from packwell.store.loading.description import described, entries_of, with_hits_of
from packwell.store.loading.model_loader import ModelLoader
from packwell.store.loading.operator_loader import create_operator, restore_operator, stored_tensors
from packwell.store.loading.sources import OpenSource
from packwell.store.loading.stored_definitions import StoredDefinitions
from packwell.store.principals import Principal
from packwell.store.records import (
    DEFAULT_CACHE,
    Destination,
    Registered,
    Registration,
    RegistrationRemoved,
    Servable,
    Withheld,
    check_version,
)
from packwell.store.registry.name_change import NameChange
from packwell.store.registry.registry import Registry
from packwell.store.registry.values import NAME
from packwell.store.residency.loaded_models import LoadedModels
from packwell.store.residency.memory_budget import MemoryBudget
from packwell.store.tenants.holdings import Contents, Holdings, HoldingsReader
from packwell.store.tenants.keys import Keys
from packwell.store.unused_files import UnusedFiles
from packwell.tasks.folder_model import FolderModel

_FETCHED_WITHOUT_LOCK_BYTES = 1 << 25

_Load = Callable[[EntrySource, ModelLoader], tuple[Operator | Model, Definition]]


class StagedChange(NameChange):
    """A change whose new versions are loaded, and whose sources and entries are already written."""

    def __init__(
        self, registry: Registry, name: str, only: Collection[int] | None, holdings: Holdings
    ) -> None:
        super().__init__(registry, name, only)
        self.holdings = holdings
        """What the sender of the change knows of the store."""
        self.runners: dict[int, Operator | Model] = {}
        self.latest_model: ModelDefinition | None = None
        """The model that was staged last, whose import the next may share."""
        self.caches: dict[str, WeightsCache] = {}
        self.resources = ExitStack()
        """Holds the caches and their transactions, which fail if the change does."""
        self.maybe_unused: set[str] = set()
        """The blobs to remove afterwards, unless a registration then uses them."""
        self.written_bytes = 0

    def check_room(self, version: int, new: Contents, blobs: PendingBlobs) -> None:
        """Raise if the sender has no room for `new` as this version."""
        replaced = [each.serial for each in self.versions.values() if each.version == version]
        self.holdings.check_room(new, blobs, self.removed.union(replaced))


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
        self.directory, self.caches = directory, caches
        self.registry, self.blobs = directory.registry, loader.blobs
        self.upstream = upstream = directory.upstream
        self.definitions = StoredDefinitions(self.registry, self.blobs, upstream.record_of)
        self.loaded_models = LoadedModels(self.registry, self.restore, budget, upstream)
        self.keys, self.unused_files = Keys(directory), UnusedFiles(directory, self.blobs, caches)
        self.holdings = HoldingsReader(self.registry, self.definitions, self.blobs, upstream)
        self._loader, self._budget = loader, budget

    @contextmanager
    def locked_for(self, by: Principal, name: str, *, frees: bool = False) -> Iterator[None]:
        """Lock for a change to a name, by one whose key may have been revoked while it waited.

        The caller must be `retried`.
        """
        with self.directory.ordered(NAME + name, by, frees=frees):
            self.keys.confirm(by)
            yield

    def put_operator(
        self,
        to: Destination,
        type: str,
        parameters: Mapping[str, object],
        sources: Mapping[str, Source],
    ) -> Registered:
        """Create an operator, or replace the one of that name."""
        blobs = PendingBlobs(self.blobs)
        for source in sources.values():
            blobs.keep(source)

        def load(entries: EntrySource, loader: ModelLoader) -> tuple[Operator, Definition]:
            return create_operator(type, parameters, sources, entries, loader.target)

        def is_identical(old: Registration) -> bool:
            if self.definitions.is_lost(old):
                return True  # Mending it must work in any cache state.
            stored = self.definitions.read(old, blobs)
            assert isinstance(stored, OperatorDefinition)
            if (stored.type, stored.tensors) != (type, stored_tensors(sources)):
                return False
            # Parameters can be spelt in many ways, and only the operator knows their normal form.
            return load(DRY_RUN, self._loader)[1] == stored

        version, old = self.place(to, "operator")
        is_restore = old is not None and old.cache == to.cache and is_identical(old)
        with self.changing(to.name, [version], self.holdings.of(to.by)) as change:
            self._stage(change, _blank(to, version), load, blobs, is_restore)
        return Registered(old is None, change.versions[version])

    def put_model(self, to: Destination, opened: OpenSource) -> Registered:
        """Add a version of a model, or replace one."""
        if to.version == "auto" and self._is_highest(to, opened):
            to = to._replace(version=None)  # Storing it again mends it, should it be damaged.
        version, old = self.place(to, "model")
        only = [version] if to.keep is None else None
        with self.changing(to.name, only, self.holdings.of(to.by)) as change:
            pruned = [] if to.keep is None else change.prune(to.keep, adding=version)
            own = change.versions.get(-version, old)
            if own and own.from_folder and Withheld.FILE_GONE not in own.withheld:
                to = to._replace(file_stats="")  # It matches no file, so the folder will prevail.
            change.claim(version)
            self.stage_model(change, to, version, old, opened)
            change.check_fits([version])
        return Registered(old is None, change.versions[version], pruned=pruned)

    def override(
        self, name: str, sources: Mapping[int, Callable[[], OpenSource]], config: ModelConfig | None
    ) -> None:
        """Serve these models, each opened in its turn, in place of a name's versions, which stay.

        Without `config`, the name's configuration holds for them too.
        """
        _, highest = self.place(Destination(name, None, DEFAULT_CACHE), "model")
        cache = highest.cache if highest else DEFAULT_CACHE
        with self.changing(name) as change:
            before = dict(change.versions)
            change.begin_override(sources)
            if config:
                change.configure(config)
            for version in sorted(sources):
                to = Destination(name, version, cache)
                self.stage_model(change, to, version, before.get(version), sources[version]())
            change.check_config()

    def stage_model(
        self,
        change: StagedChange,
        to: Destination,
        version: int,
        old: Registration | None,
        opened: OpenSource,
    ) -> None:
        """Load a model, and add it to `change` as a version that takes the place of `old`."""
        # The import is spared, if the files alone are too large.
        change.check_room(version, Contents.of_source(opened.source), opened.blobs)
        is_restore = needs_import = False
        if old and old.cache == to.cache:
            # A lost record has no digest. Mending it must work in any cache state.
            is_restore = not old.digest or self.definitions.has_source(old, opened)
            # Only an import gives all the blobs of a model that is registered again to mend it.
            needs_import = is_restore and not self.definitions.is_sound(old)

        def load(entries: EntrySource, loader: ModelLoader) -> tuple[Model, Definition]:
            others = chain(
                self.definitions.like(opened.source), filter(None, [change.latest_model])
            )
            try:
                derived = None if needs_import else loader.derived(opened, others, entries)
                model, definition = derived or loader.imported(opened, entries, not is_restore)
            except DamagedSource as error:
                if opened.source.adapter:
                    raise InvalidState(f"the base must be registered again: {error}") from error
                raise MissingParts(f"send the whole file: {error}") from error
            if old and not is_restore:
                self._check_keeps_task(old, model, opened)
            change.latest_model = definition
            return model, definition

        registration = replace(_blank(to, version), digest=opened.digest)
        self._stage(change, registration, load, opened.blobs, is_restore)

    def ignore_modules(self, change: StagedChange, modules: tuple[str, ...]) -> None:
        """Load a name's adapters again, as restores, with other modules to ignore."""
        adapted = [each for each in change.versions.values() if "adapter" in each.parameters]
        if not adapted:
            raise InvalidParameter(f"{change.name!r} has no adapter, and so no modules to ignore")
        for old in adapted:
            opened = self.definitions.source(old)
            if old.version > 0 and (adapter := opened.source.adapter):
                source = replace(opened.source, adapter=replace(adapter, ignore_modules=modules))
                self.restage(change, old, replace(opened, source=source))
                new = change.versions[old.version]
                change.versions[old.version] = replace(new, digest=old.digest)

    def restage(self, change: StagedChange, old: Registration, opened: OpenSource) -> None:
        """Give a version another source. It keeps its cache, its origin and its availability."""
        to = Destination(old.name, old.version, old.cache, file_stats=old.file_stats)
        self.stage_model(change, to, old.version, old, opened)
        new = change.versions[old.version]
        change.versions[old.version] = replace(new, withheld=old.withheld, loaded=old.loaded)

    def place(self, to: Destination, kind: str) -> tuple[int, Registration | None]:
        """Return the version that a put would make, and the registration that it would replace."""
        to.by.check_may_create(to.name)
        highest = self.registry.highest(to.name)
        if highest and highest.kind != kind:
            raise (AlreadyExists if to.create_only else InvalidState)(
                f"the name {to.name!r} is held by the {highest.kind} of that name; "
                "delete it, or choose another name"
            )
        number = highest.version if highest else 0
        if isinstance(to.version, str):
            version = max(number, self.registry.name_record(to.name).highest_deleted) + 1
        else:
            version = to.version or number or 1
        check_version(version)
        old = highest if version == number else self.registry.find(to.name, version)
        if old and to.create_only:
            raise AlreadyExists(f"{kind} {old.label!r} exists, and the request was only to create")
        return version, old

    @contextmanager
    def changing(
        self,
        name: str,
        only: Collection[int] | None = None,
        holdings: Holdings | None = None,
        *,
        is_revision: bool = False,
    ) -> Iterator[StagedChange]:
        """Yield a change to a name, or to `only` some of its versions, and then commit it.

        If the block raises, nothing changes. A crash leaves only unused files. A revision
        records how this host loads a version, and is nothing to other hosts.
        """
        change = StagedChange(self.registry, name, only, holdings or Holdings(self.blobs))
        try:
            with change.resources:
                yield change
                removed = change.removed_registrations
                for each in removed:
                    change.maybe_unused.update(self.registry.blobs(each.serial))
                change.commit(
                    self.upstream.revise_name if is_revision else self.upstream.change_name
                )
        except Unavailable:
            if not self.registry.database.is_replica:
                change.maybe_unused.clear()  # A commit that failed to sync may yet be found.
            raise
        finally:
            self.blobs.remove(self.registry.usage.unused_blobs(change.maybe_unused))
        for runner in change.runners.values():
            release_all(entries_of(runner))  # From here on, the registration is their user.
        for each in removed:
            if each.pushed_by:  # Its key is no longer charged for its entries.
                self.caches.evict(each.cache, [use.key for use in each.uses])
        self.loaded_models.synchronize()
        for version, runner in change.runners.items():
            if self.registry.is_preloaded(change.versions[version]):
                self.loaded_models.add(Servable(change.versions[version], runner))
        if change.runners:
            self.upstream.note_written(change.written_bytes)

    def restore(self, registration: Registration, target: str | None = None) -> Servable:
        """Load a registration from its definition, in any cache state."""
        if registration.is_stub:
            return self._fetch(registration)
        blobs = PendingBlobs(self.blobs)
        stored = self.definitions.read(registration, blobs)
        loader = replace(self._loader, target=target) if target else self._loader
        with self.caches.using(registration.cache) as cache:
            runner, definition = self._restored(stored, blobs, cache.restoring(), loader)
        try:
            keys = [entry.key for entry in entries_of(runner)]
            if definition is not stored:
                registration = self._revise(registration, runner, definition, blobs)
            elif keys != [use.key for use in registration.uses] or blobs.has_fetched:
                kept = self.registry.blobs(registration.serial)
                registration = self._revise(registration, runner, definition, blobs, kept)
        finally:
            release_all(entries_of(runner))
        return Servable(registration, runner)

    def upgrade(self, model: Registration) -> None:
        """Import a model again if an earlier release stored it. The write lock must be free."""
        with suppress(RegistrationRemoved):
            if not self.definitions.is_current(model):
                self.restore(model)

    def _restored(
        self, stored: Definition, blobs: PendingBlobs, entries: EntrySource, loader: ModelLoader
    ) -> tuple[Operator | Model, Definition]:
        if isinstance(stored, OperatorDefinition):
            return restore_operator(stored, blobs, entries, loader.target), stored
        opened, others = OpenSource.of(stored.source, blobs), self.definitions.like(stored.source)
        return loader.restored(opened, stored, others, entries)

    def _fetch(self, stub: Registration) -> Servable:
        """Bring a version's files from the bucket, and load it in place of its stub."""
        record, blobs = self.upstream.record_of(stub), PendingBlobs(self.blobs)
        absent = self.blobs.absent(record.sizes)
        # Larger ones wait for the lock, so that the adapters of one base do not each fetch it.
        is_small = sum(record.sizes[digest] for digest in absent) <= _FETCHED_WITHOUT_LOCK_BYTES
        blobs.fetch_absent(absent if is_small else ())
        with self.directory.write_lock():
            if not self.registry.definition(stub.serial):
                raise RegistrationRemoved
            blobs.fetch_absent(record.sizes)
            with self.changing(stub.name, [stub.version], is_revision=True) as change:
                if stub.serial not in {each.serial for each in change.versions.values()}:
                    raise RegistrationRemoved
                load = partial(self._restored, record.definition, blobs)
                self._stage(change, replace(stub, is_stub=False), load, blobs, is_restore=True)
        return Servable(change.versions[stub.version], change.runners[stub.version])

    def _is_highest(self, to: Destination, opened: OpenSource) -> bool:
        """Return whether a name's highest version has these files and options already."""
        highest = self.registry.highest(to.name)
        if not highest or (highest.kind, highest.cache) != ("model", to.cache):
            return False
        return self.definitions.is_unchanged(highest, opened)

    def _check_keeps_task(self, old: Registration, new: Model, opened: OpenSource) -> None:
        """Refuse damaged side files in place of those with which the same graph takes texts."""
        fault = new.reader_fault if isinstance(new, FolderModel) else ""
        if fault and old.task:
            with suppress(InvalidState):  # Its definition is lost.
                if self.definitions.source(old).source.parts == opened.source.parts:
                    raise InvalidParameter(f"{old.label!r} would take only tensors: {fault}")

    def _revise(
        self,
        old: Registration,
        runner: Operator | Model,
        definition: Definition,
        blobs: PendingBlobs,
        kept: Collection[str] = (),
    ) -> Registration:
        """Record how this release loads a model, so that its new entries and blobs are kept."""

        def revised(registration: Registration) -> Registration:
            # A restore is no look-up, so the hits and misses stay those of the registration.
            return with_hits_of(old, described(registration, runner, definition))

        if not self.directory.scratch:
            with suppress(StorageFull), self.directory.write_lock():
                current = self.registry.find(old.name, old.version)
                if current and current.serial == old.serial:
                    with self.changing(old.name, [old.version], is_revision=True) as change:
                        self._store(change, revised(current), definition, blobs, kept)
                    return change.versions[old.version]
        return revised(old)

    def _stage(
        self,
        change: StagedChange,
        blank: Registration,
        load: _Load,
        blobs: PendingBlobs,
        is_restore: bool,
    ) -> None:
        """Load an operator or a model within a transaction of its cache, which `change` ends."""

        def store_table(source: Source) -> None:
            change.maybe_unused.add(source.digest)
            self.blobs.add([source])

        change.holdings.check_cache(blank.cache)
        if blank.cache not in change.caches:
            change.caches[blank.cache] = change.resources.enter_context(
                self.caches.using(blank.cache)
            )
        cache = change.caches[blank.cache]
        with ExitStack() as transaction:
            if is_restore:
                session = cache.restoring(elsewhere=self.registry.database.is_replica)
            else:
                session = cache.knowing(self._known(change, blank))
            entries = transaction.enter_context(session.transaction())
            runner, definition = load(entries, replace(self._loader, store_table=store_table))
            registration = change.holdings.as_pushed(described(blank, runner, definition))
            change.check_room(blank.version, Contents.of(registration, definition), blobs)
            if self._budget:
                self._budget.check(registration)
            self._store(change, registration, definition, blobs)
            change.runners[registration.version] = runner
            change.resources.enter_context(transaction.pop_all())

    def _known(self, change: StagedChange, new: Registration) -> Collection[str] | None:
        """Return the keys that a cache is to take as held, or None for those of its index."""
        held, accepted = change.holdings.entries(new.cache), self.caches.accepted(new.cache)
        if held is None or accepted is None:
            return accepted if held is None else held
        return {key for key in held if key in accepted}

    def _store(
        self,
        change: StagedChange,
        registration: Registration,
        definition: Definition,
        blobs: PendingBlobs,
        kept: Collection[str] = (),
    ) -> None:
        """Write a registration's new blobs, and add its record to the change."""
        needed = definition.blobs
        if isinstance(definition, ModelDefinition):  # An adapter's base may not have been fetched.
            blobs.fetch_absent(definition.source.blobs)
        change.maybe_unused.update(needed.intersection(blobs.sources))
        change.written_bytes += blobs.store(needed)
        change.put(registration, to_json(definition), needed.union(kept))


def _blank(to: Destination, version: int) -> Registration:
    """Make a registration that has only its place, for `described` to complete."""
    return Registration(to.name, version, cache=to.cache, file_stats=to.file_stats)
