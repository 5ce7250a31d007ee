"""The operators and models that this process has in memory, kept in step with the registry."""

import gc
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace

from packwell.errors import Error, InvalidState, NotFound, Unavailable
from packwell.locks import fork_safe_lock
from packwell.store.records import Registration, Served
from packwell.store.registry import Registry

_Names = dict[tuple[str, int | None], Served]


class RegistrationRemoved(Exception):
    """The registration was replaced or deleted while it was being restored."""


class LoadedModels:
    """Restores each registration once, on first use, and drops it when the registry does."""

    def __init__(self, registry: Registry, restore: Callable[[Registration], Served]) -> None:
        self._registry = registry
        self._published = registry.published
        self._restore = restore
        self._lock = fork_safe_lock()
        self._restoring: weakref.WeakValueDictionary[int, threading.Lock] = (
            weakref.WeakValueDictionary()
        )
        self._served: dict[int, Served] = {}
        self._failures: dict[int, tuple[int | None, str]] = {}
        self._dropped: weakref.WeakSet[Served] = weakref.WeakSet()
        # The answers that are right for one generation. One attribute, so `peek` needs no lock.
        self._view: tuple[int, _Names] = (-1, {})

    @property
    def stale(self) -> bool:
        return self._published[0] != self._view[0]

    def peek(self, name: str, version: int | None = None) -> Served | None:
        generation, names = self._view
        return names.get((name, version)) if self._published[0] == generation else None

    def get(self, name: str, version: int | None) -> Served:
        while not (served := self.peek(name, version)):
            generation, names = self.synchronize()
            registration = self._choose(name, version)
            try:
                served = names[name, version] = self._serve(registration, generation)
            except RegistrationRemoved:
                continue
            break
        return served

    def synchronize(self) -> tuple[int, _Names]:
        """Drop what the registry no longer serves. Return the generation, and its names."""
        with self._lock:
            if self.stale:
                generation, serials = self._registry.loaded_serials()
                if generation != self._view[0]:
                    self._view = (generation, {})
                    self._dropped.update(map(self._served.pop, self._served.keys() - serials))
                    self._failures = {s: x for s, x in self._failures.items() if s in serials}
            return self._view

    @property
    def has_garbage(self) -> bool:
        return bool(self._dropped)

    def collect_garbage(self) -> None:
        """Collect cycles that hold dropped models. An idle process would never unmap them."""
        with self._lock:
            if not self.has_garbage:
                return
            self._dropped.clear()
        gc.collect()

    def add(self, served: Served) -> Served:
        """Keep what was just built, unless the same is already here or it is no longer served."""
        serial = served.registration.serial
        with self._lock:
            self._failures.pop(serial, None)
            if not self._registry.is_loaded(serial):
                return served
            return self._served.setdefault(serial, served)

    def with_failure(self, registration: Registration) -> Registration:
        failure = self._failures.get(registration.serial)
        return replace(registration, failure=failure[1]) if failure else registration

    def clear(self) -> None:
        with self._lock:
            self._view, self._served = (-1, {}), {}

    def _choose(self, name: str, version: int | None) -> Registration:
        found = self._registry.named(name, version=version)
        if loaded := [registration for registration in found if registration.loaded]:
            return loaded[-1]
        raise NotFound(f"{found[0].kind} {name!r} is unloaded; load it first")

    def _serve(self, registration: Registration, generation: int) -> Served:
        serial = registration.serial
        with self._lock:
            restoring = self._restoring.setdefault(serial, fork_safe_lock())
        with restoring:
            if served := self._served.get(serial):
                return served
            # Any change to the store may have mended a failure; until then, do not try again.
            failed_in, reason = self._failures.get(serial, (None, ""))
            if failed_in == generation:
                raise InvalidState(reason)
            try:
                return self.add(self._restore(registration))
            except Unavailable:
                raise
            except Exception as error:  # Whatever it is, it must not stop the others.
                if not self._registry.is_loaded(serial):
                    raise RegistrationRemoved from error
                reason = f"{registration.kind} {registration.label!r} cannot be restored: {error}"
                # What is not our own refusal, such as a lack of memory, may pass by itself.
                self._failures[serial] = (generation if isinstance(error, Error) else None, reason)
                raise InvalidState(reason) from error
