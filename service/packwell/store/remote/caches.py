"""The caches of a store whose bucket has their states and limits. Their entries stay local."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from packwell.cache import CacheStats, WeightsCache
from packwell.cache.weights_cache import check_finalization, check_max_bytes
from packwell.errors import AlreadyExists, InvalidState
from packwell.operators import Source
from packwell.store.caches import Caches, new_folder, no_such_cache
from packwell.store.directory import StoreDirectory
from packwell.store.principals import UNRESTRICTED
from packwell.store.records import DEFAULT_CACHE, check_name
from packwell.store.registry import values
from packwell.store.registry.mirror import Mirror
from packwell.store.registry.values import CACHE, NAME, CacheValue
from packwell.store.remote.replica import Entry, Replica
from packwell.store.residency.memory_budget import MemoryBudget
from packwell.store.upstream import retried


class RemoteCaches(Caches):
    """Makes each change to a cache in the bucket, and gives the local index what that says."""

    def __init__(
        self, directory: StoreDirectory, replica: Replica, budget: MemoryBudget | None
    ) -> None:
        self._replica, self._mirror = replica, directory.registry.mirror
        self._applied: dict[str, CacheValue] = {}
        self._fixed = lru_cache(4)(lambda digest: read_fixed(replica.sources.load(digest)))
        super().__init__(directory, budget)

    def put(self, name: str, max_bytes: int | None = None, *, create_only: bool = False) -> bool:
        check_max_bytes(max_bytes)
        is_new = False

        def build(old: CacheValue | None) -> Entry:
            nonlocal is_new
            if old and create_only:
                raise AlreadyExists(f"cache {name!r} exists, and the request was only to create")
            is_new = old is None
            return _entry(name, (old or CacheValue(new_folder(name)))._replace(max_bytes=max_bytes))

        self._change(name, build)
        return is_new

    def delete(self, name: str) -> None:
        def build(old: CacheValue | None) -> Entry:
            self._check_unused(name)
            return _entry(name, CacheValue(new_folder(name)) if name == DEFAULT_CACHE else None)

        self._change(name, build)
        with self._directory.write_lock(frees=True):
            self.sweep()

    def finalize(self, name: str, kind: str) -> CacheStats:
        check_finalization(kind)
        fixed = _FixedEntries(self._replica, name, self._mirror)

        def build(old: CacheValue | None) -> Entry:
            if old is None:
                raise no_such_cache(name)
            if (old.state, kind) == ("hard", "soft"):
                raise InvalidState("the cache is hard-finalized and cannot go back to soft")
            if kind == "hard" or old.state == "soft":
                return _entry(
                    name, old._replace(state=kind, fixed=old.fixed if kind == "soft" else "")
                )
            with self.using(name) as cache:
                blob = fixed_blob(cache.unused() | fixed.up_to_date())
            new = _entry(name, old._replace(state=kind, fixed=blob.digest))
            return new._replace(blobs={blob.digest: (blob.shape[0], blob.load)})

        self._change(name, build)
        return self.stats(name)

    def accepted(self, name: str) -> Collection[str] | None:
        value = self._value(name)
        return self._fixed(value.fixed) if value and value.state == "soft" else None

    @contextmanager
    def using(self, name: str) -> Iterator[WeightsCache]:
        with super().using(name) as cache:
            value = self._value(name)
            is_same_cache = value and cache.path and cache.path.name == value.folder
            if value and is_same_cache and self._applied.get(name) != value:
                cache.adopt(value.state, value.max_bytes)
                self._applied[name] = value
            yield cache

    def _value(self, name: str) -> CacheValue | None:
        text = self._mirror.value(CACHE + name)
        return CacheValue.from_json(text) if text else None

    @retried
    def _change(self, name: str, build: Callable[[CacheValue | None], Entry]) -> None:
        check_name(name, "cache name")
        with self._directory.ordered(CACHE + name, UNRESTRICTED, frees=True):
            self._replica.commit(lambda: build(self._value(name)))


class _FixedEntries:
    """Gathers the entries of all versions in a cache, and later only those of what has changed."""

    def __init__(self, replica: Replica, cache: str, mirror: Mirror) -> None:
        self._replica, self._cache, self._mirror = replica, cache, mirror
        self._position = 0
        self._sizes: dict[str, int] = {}

    def up_to_date(self) -> dict[str, int]:
        position = self._mirror.position
        named = values.records_in(self._mirror.values(NAME, after=self._position))
        digests = {digest for cache, digest in named if cache == self._cache}
        for record in self._replica.map(self._replica.sources.record, digests):
            self._sizes.update((use.key, use.bytes) for use in record.entries + record.tables)
        self._position = position
        return self._sizes


def fixed_blob(sizes: Mapping[str, int]) -> Source:
    """Return the blob that lists what a soft-finalized cache accepts."""
    return Source.of(np.frombuffer(json.dumps(sizes, sort_keys=True).encode(), np.uint8))


def read_fixed(blob: np.ndarray) -> dict[str, int]:
    return dict(json.loads(blob.tobytes()))


def _entry(name: str, value: CacheValue | None) -> Entry:
    return Entry({CACHE + name: value.to_json() if value else ""})
