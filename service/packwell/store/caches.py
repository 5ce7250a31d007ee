"""Creates, opens and deletes the named weights caches of a store."""

import secrets
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from packwell.cache import CacheStats, EntryInfo, WeightsCache
from packwell.cache.disk import locked, sync
from packwell.cache.usage import Counts
from packwell.cache.weights_cache import check_max_bytes
from packwell.errors import AlreadyExists, InvalidState, NotFound, Unavailable
from packwell.locks import fork_safe_lock
from packwell.store.directory import StoreDirectory
from packwell.store.records import DEFAULT_CACHE, check_name
from packwell.store.registry.registry import Registry
from packwell.store.registry.sums import saved_names
from packwell.store.residency.memory_budget import MemoryBudget

# Folders with other names are somebody else's, and are never removed.
_ANY_FOLDER = "*." + "[0-9a-f]" * 8


class Survey(NamedTuple):
    """A store's caches."""

    sound: list[tuple[str, CacheStats, Collection[int]]]
    """Each one's name, its counters, and the sizes of the entries that nothing uses."""
    damaged: dict[str, str]
    """By name, what is wrong with each of the others."""


class Caches:
    """A store's caches. Each creation gets a new folder, so no worker can mistake an old one."""

    def __init__(self, directory: StoreDirectory, budget: MemoryBudget | None = None) -> None:
        self._budget = budget
        self._directory = directory
        self._registry = directory.registry
        self._open: dict[str, WeightsCache] = {}
        self._lock = fork_safe_lock()
        if DEFAULT_CACHE not in self.names():
            with suppress(AlreadyExists):
                self.put(DEFAULT_CACHE, create_only=True)

    def names(self) -> list[str]:
        return list(self._registry.caches.folders())

    def stats(self, name: str) -> CacheStats:
        with self.using(name) as cache:
            return cache.stats()

    def all_stats(self) -> dict[str, CacheStats]:
        stats = {}
        for name in self.names():
            with suppress(NotFound):  # It was deleted meanwhile.
                stats[name] = self.stats(name)
        return stats

    def survey(self) -> Survey:
        """Read every cache that can be read, and say why the others cannot."""
        in_use, survey = self._registry.usage.entry_counts(), Survey([], {})
        for name in self.names():
            try:
                with suppress(NotFound), self.using(name) as cache:  # It may be deleted meanwhile.
                    stats = cache.stats()
                    unused = cache.unused() if stats.entries != in_use.get(name, 0) else {}
                    survey.sound.append((name, stats, unused.values()))
            except InvalidState as error:
                survey.damaged[name] = str(error)
        return survey

    def entries(self, name: str, *, after: str = "", limit: int | None = None) -> list[EntryInfo]:
        """List a page of entries by key. `after` is the last key of the page before."""
        with self.using(name) as cache:
            return cache.page(after, limit)

    def put(self, name: str, max_bytes: int | None = None, *, create_only: bool = False) -> bool:
        """Create a cache, or set its bound. Return whether it is new."""
        check_name(name, "cache name")
        check_max_bytes(max_bytes)
        with self._directory.write_lock():
            if not self._registry.caches.folders(name):
                self._create(name, max_bytes)
                return True
            if create_only:
                raise AlreadyExists(f"cache {name!r} exists, and the request was only to create")
            with self.using(name) as cache:
                cache.set_max_bytes(max_bytes)
            return False

    def delete(self, name: str) -> None:
        """Delete a cache that nothing is registered in. `default` comes back, open and empty."""
        with self._directory.write_lock(frees=True):
            self._check_unused(name)
            if name == DEFAULT_CACHE:
                self._create(name, None)
            else:
                self._registry.caches.set_folder(name, None)
            self.sweep()

    def finalize(self, name: str, kind: str) -> CacheStats:
        """Finalize a cache, "soft" or "hard", and return its statistics."""
        with self._directory.write_lock(frees=True), self.using(name) as cache:
            cache.finalize(kind)
            return cache.stats()

    def prune(self, name: str) -> CacheStats:
        """Remove a cache's unused entries, and return its statistics."""
        with self._directory.write_lock(frees=True), self.using(name) as cache:
            cache.prune()
            return cache.stats()

    def accepted(self, name: str) -> Collection[str] | None:
        """Return the keys that a soft-finalized cache accepts, unless its own index says so."""
        return None

    def evict(self, name: str, keys: Collection[str]) -> None:
        """Remove those of an open cache's entries that nothing uses. A damaged cache keeps them."""
        with suppress(InvalidState), self.using(name) as cache:
            cache.evict(keys)

    @contextmanager
    def using(self, name: str) -> Iterator[WeightsCache]:
        """Yield a cache, whose folder no worker will remove during the block."""
        with self._directory.locked(self._directory.caches, shared=True):
            folder = self._folder(name)
            with self._lock:
                if folder not in self._open:
                    scratch = self._directory.scratch
                    self._open[folder] = WeightsCache(
                        self._directory.caches / folder,
                        scratch=scratch / "caches" / folder if scratch else None,
                        users=_Users(self._registry, self._budget, name),
                    )
                cache = self._open[folder]
            yield cache

    def sweep(self) -> None:
        """Remove the folders of deleted caches. The caller holds the store's lock."""
        kept = self._registry.caches.folders().values()
        folders = self._directory.caches.glob(_ANY_FOLDER)
        if deleted := [path for path in folders if path.name not in kept]:
            with locked(self._directory.caches):
                self.forget_deleted()
                for path in deleted:
                    shutil.rmtree(path, ignore_errors=True)

    def forget_deleted(self) -> None:
        """Let go of the caches that any worker has deleted."""
        with self._lock:
            for folder in self._open.keys() - self._registry.caches.folders().values():
                del self._open[folder]

    def seal(self) -> dict[str, CacheStats]:
        """Prepare the caches to be served read-only, and return their final statistics."""
        stats = {}
        for name in self.names():
            with self.using(name) as cache:
                cache.seal()
                stats[name] = cache.stats()
        return stats

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1].close()

    def _folder(self, name: str) -> str:
        check_name(name, "cache name")
        folder = self._registry.caches.folders(name).get(name)
        if folder is None and self._directory.upstream.look():
            folder = self._registry.caches.folders(name).get(name)
        if folder is None:
            raise no_such_cache(name)
        return folder

    def _check_unused(self, name: str) -> None:
        self._folder(name)
        if users := self._registry.usage.registered_in(name, 6):
            shown = ", ".join(users[:5]) + (", ..." if len(users) > 5 else "")
            raise InvalidState(f"cache {name!r} is in use by {shown}; delete those first")

    def _create(self, name: str, max_bytes: int | None) -> None:
        path = self._directory.caches / new_folder(name)
        try:
            WeightsCache(path, max_bytes=max_bytes).close()
            sync(path)
            sync(self._directory.caches)
            self._registry.caches.set_folder(name, path.name)
        except Unavailable:
            raise  # A commit that failed to sync may yet be found. If not, `sweep` tidies up.
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)
            raise


def new_folder(cache: str) -> str:
    return f"{cache}.{secrets.token_hex(4)}"


def no_such_cache(name: str) -> NotFound:
    return NotFound(f"there is no cache named {name!r}")


@dataclass(frozen=True)
class _Users:
    """A cache's registrations. Under a budget, only those that it holds count as loaded."""

    registry: Registry
    budget: MemoryBudget | None
    cache: str

    def references(self, keys: Collection[str]) -> dict[str, Counts]:
        held = self.budget.references(self.cache, keys) if self.budget else None
        return {
            key: Counts(loaded if held is None else held.get(key, 0), total)
            for key, loaded, total in self.registry.usage.references(self.cache, keys)
        }

    def names(self, keys: Collection[str]) -> dict[str, dict[str, None]]:
        names: dict[str, dict[str, None]] = defaultdict(dict)
        for key, label in self.registry.usage.users(self.cache, keys):
            names[key][label] = None
        return names

    def bytes_saved(self) -> Counts:
        sums = self.registry.usage.totals()
        loaded, total = (sums[name] for name in saved_names(self.cache))
        return Counts(self.budget.bytes_saved(self.cache) if self.budget else loaded, total)
