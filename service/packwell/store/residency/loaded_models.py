"""The operators and models that this process has in memory, kept in step with the registry."""

import gc
import threading
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from packwell.cache.mapping import mapping_count
from packwell.errors import Error, InvalidState, NotFound, StorageFull, TooLarge, Unavailable
from packwell.locks import fork_safe_lock
from packwell.store.records import Registration, RegistrationRemoved, Servable, Withheld
from packwell.store.registry.registry import Registry
from packwell.store.residency.memory_budget import MemoryBudget
from packwell.store.upstream import Upstream

# Linux allows a process 65,530 by default, and its code and heaps need some.
MOST_MAPPINGS = 48_000

_Names = dict[tuple[str, int | None], Servable]


class LoadWaits(NamedTuple):
    """What a caller wants to be told when a registration is not loaded yet."""

    lacks_room: Callable[[], None] = lambda: None
    """Is called again and again while runs hold the budget's room. It may raise to give up."""
    ended: Callable[[int], None] = lambda _: None
    """Gets the nanoseconds that the wait and the load took."""
    must_load: Callable[[], None] = lambda: None
    """Is called before either. It may raise to give up."""
    must_fetch: Callable[[], None] = lambda: None
    """Is called before a wait for the bucket."""


UNWATCHED = LoadWaits()


class _Failure(NamedTuple):
    """Why this process could not restore a registration."""

    registration: Registration
    reason: str
    generation: int | None  # in which it is not worth trying again


class LoadedModels:
    """Restores each registration once, on first use, and drops it when the registry does.

    It also drops what the `budget` evicts, and the least recently used if mappings run short.
    """

    def __init__(
        self,
        registry: Registry,
        restore: Callable[[Registration], Servable],
        budget: MemoryBudget | None,
        upstream: Upstream,
    ) -> None:
        self._registry, self._upstream = registry, upstream
        self._published = registry.published
        self._restore, self._budget = restore, budget
        self._lock = fork_safe_lock()
        self._restoring: weakref.WeakValueDictionary[int, threading.Lock] = (
            weakref.WeakValueDictionary()
        )
        self._servables: OrderedDict[int, Servable] = OrderedDict()
        self._failures: dict[int, _Failure] = {}
        self._dropped: weakref.WeakSet[Servable] = weakref.WeakSet()
        # The answers that are right for one generation. One attribute, so `peek` needs no lock.
        self._view: tuple[int, _Names] = (-1, {})
        self._removals = 0  # the budget's, when they were last followed
        self.counts = Counter[str]()
        """This process's "loads", and its "evictions" for want of mappings."""

    @property
    def stale(self) -> bool:
        """Whether the registry has changed since `synchronize`."""
        return self._published[0] != self._view[0]

    def peek(self, name: str, version: int | None = None) -> Servable | None:
        """Return what is loaded under a name, if nothing has changed. It takes no lock."""
        generation, names = self._view
        return names.get((name, version)) if self._published[0] == generation else None

    def holds(self, serial: int) -> bool:
        """Return whether the budget counts a registration as loaded, or else this process does."""
        return self._budget.holds(serial) if self._budget else serial in self._servables

    @contextmanager
    def running(
        self, name: str, version: int | None, waits: LoadWaits = UNWATCHED
    ) -> Iterator[Servable]:
        """Keep a name's version loaded during the block."""
        started, servable = time.perf_counter_ns(), self.peek(name, version)
        if servable and not self._budget:
            self._mark_used(servable)
            yield servable
            return
        with ExitStack() as stack:
            servable, was_loaded = self._find(name, version, stack, waits)
            if not was_loaded:
                waits.ended(time.perf_counter_ns() - started)
            self._mark_used(servable)
            yield servable

    def get(self, name: str, version: int | None) -> Servable:
        with self.running(name, version) as servable:
            return servable

    def synchronize(self) -> tuple[int, _Names]:
        """Drop what the registry no longer serves. Return the generation, and its names."""
        with self._lock:
            if self.stale:
                generation, gone = self._registry.removed_since(self._view[0], self._serials)
                if generation != self._view[0]:
                    self._view = (generation, {})
                    self._dropped.update(self._drop(gone))
                    for serial in gone:
                        self._failures.pop(serial, None)
                    if self._budget:
                        self._budget.forget(gone)
            return self._view

    @property
    def has_evicted(self) -> bool:
        """Whether the budget has removed anything since `drop_evicted`."""
        return bool(self._budget and self._budget.removals != self._removals)

    def drop_evicted(self) -> None:
        """Drop what any worker has evicted from the budget."""
        if self._budget and self.has_evicted:
            with self._lock:
                self._removals, gone = self._budget.removed_since(self._removals, self._servables)
                self._drop(gone)

    @property
    def has_garbage(self) -> bool:
        """Whether something that was dropped is still in memory."""
        return bool(self._dropped)

    def collect_garbage(self) -> None:
        """Collect cycles that hold dropped models. An idle process would never unmap them."""
        with self._lock:
            if not self.has_garbage:
                return
            self._dropped.clear()
        gc.collect()

    def add(self, servable: Servable) -> Servable:
        """Keep what was just loaded, unless the same is already here or it is not to be loaded."""
        serial = servable.registration.serial
        with self._lock:
            self._failures.pop(serial, None)
            is_evicted = self._budget is not None and not self._budget.holds(serial)
            if is_evicted or not self._registry.is_loaded(serial):
                return servable
            servable = self._servables.setdefault(serial, servable)
            while mapping_count() > MOST_MAPPINGS and len(self._servables) > 1:
                self._drop([next(iter(self._servables))])
                self.counts["evictions"] += 1
            return servable

    def with_failure(self, registration: Registration) -> Registration:
        """Return a registration with the reason why this process cannot load it, if any."""
        if failure := self._failures.get(registration.serial):
            return replace(registration, failure=failure.reason)
        try:
            if self._budget:
                self._budget.check(registration)
        except TooLarge as error:
            return replace(registration, failure=str(error))
        return registration

    def forget_failures(self, serials: Iterable[int]) -> None:
        """Let the next use of these registrations try to restore them again."""
        with self._lock:
            for serial in serials:
                self._failures.pop(serial, None)

    def failed(self) -> list[Registration]:
        """Return those that are sound in the registry, and that this process could not restore."""
        self.synchronize()
        return [
            each.registration for each in list(self._failures.values()) if each.registration.ready
        ]

    def clear(self) -> None:
        with self._lock:
            self._view, self._servables = (-1, {}), OrderedDict()

    def _serials(self) -> set[int]:
        return {
            *self._servables,
            *self._failures,
            *(self._budget.serials() if self._budget else ()),
        }

    def _mark_used(self, servable: Servable) -> None:
        with suppress(KeyError):
            self._servables.move_to_end(servable.registration.serial)

    def _drop(self, serials: Iterable[int]) -> list[Servable]:
        dropped = [
            servable for serial in serials if (servable := self._servables.pop(serial, None))
        ]
        for servable in dropped:
            for version in (None, servable.version):
                self._view[1].pop((servable.name, version), None)
        return dropped

    def _find(
        self, name: str, version: int | None, stack: ExitStack, waits: LoadWaits
    ) -> tuple[Servable, bool]:
        """Return what a name serves, and whether it was loaded already.

        `stack` gains the budget's hold on it.
        """
        has_fetched = False
        while True:
            known = self.peek(name, version)
            generation, names = self._view if known else self.synchronize()
            registration = known.registration if known else self._look_for(name, version, waits)
            if registration.serial not in self._servables:
                waits.must_load()
            if registration.is_stub:
                waits.must_fetch()
                with suppress(RegistrationRemoved):
                    fetched = self._serve(registration, generation)
                    if not self._budget:  # The disk may have given it up again already.
                        return fetched, False
                has_fetched = True
                continue  # It now has another serial, and entries for a budget to hold.
            if self._budget:
                stack.enter_context(self._budget.running(registration, waits.lacks_room))
                self.drop_evicted()
            was_loaded = registration.serial in self._servables
            if known and was_loaded:
                return known, not has_fetched
            try:
                servable = self._serve(registration, generation)
            except Exception as error:
                if self._budget:
                    self._budget.forget([registration.serial])
                if not isinstance(error, RegistrationRemoved):
                    raise
                stack.close()
                continue
            with self._lock:
                if servable.registration.serial in self._servables:
                    names[name, version] = servable
            return servable, was_loaded and not has_fetched

    def _look_for(self, name: str, version: int | None, waits: LoadWaits) -> Registration:
        """Do as `_choose` does, but ask any bucket before saying that nothing answers."""
        if self._registry.database.is_replica:
            with suppress(NotFound):
                return self._choose(name, version)
            waits.must_load()
            waits.must_fetch()
            self._upstream.look()
        return self._choose(name, version)

    def _choose(self, name: str, version: int | None) -> Registration:
        """Return the registration that answers, or raise the reason why none does."""
        if version is None:
            found = self._registry.default_version(name)
        else:
            (found,) = self._registry.named(name, version=version)
        if found.loaded:
            return found
        if found.withheld == {Withheld.UNLOADED}:
            raise NotFound(f"{found.kind} {name!r} is unloaded; load it first")
        raise NotFound(f"{found.kind} {found.label!r} is unavailable: {found.reason}")

    def _serve(self, registration: Registration, generation: int) -> Servable:
        """Restore a registration once, however many threads ask, and remember a failure."""
        serial = registration.serial
        with self._lock:
            restoring = self._restoring.setdefault(serial, fork_safe_lock())
        with restoring:
            if servable := self._servables.get(serial):
                return servable
            # Any change to the store may have mended a failure; until then, do not try again.
            if (failure := self._failures.get(serial)) and failure.generation == generation:
                raise InvalidState(failure.reason)
            try:
                servable = self.add(self._restore(registration))
            except (RegistrationRemoved, StorageFull, Unavailable):
                raise
            except Exception as error:  # Whatever it is, it must not stop the others.
                if registration.remote:
                    self._upstream.look()  # It may have been replaced, and its files collected.
                if not self._registry.is_loaded(serial):
                    raise RegistrationRemoved from error
                reason = f"{registration.kind} {registration.label!r} cannot be restored: {error}"
                # What is not our own refusal, such as a lack of memory, may pass by itself.
                until = generation if isinstance(error, Error) else None
                self._failures[serial] = _Failure(registration, reason, until)
                raise InvalidState(reason) from error
            with self._lock:
                self.counts["loads"] += 1
            return servable
