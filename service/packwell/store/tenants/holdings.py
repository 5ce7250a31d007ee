"""Works out what a key's own models and its bases hold, which is all that it may know of a store.

Storage is shared, but a key's push is answered as if nothing else were stored.
"""

from collections.abc import Callable, Collection, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from sys import intern
from typing import NamedTuple

from packwell.errors import StorageFull
from packwell.lru_cache import LruCache
from packwell.store.blobs import BlobStore, PendingBlobs
from packwell.store.caches import no_such_cache
from packwell.store.loading.definitions import Definition, ModelSource, OperatorDefinition
from packwell.store.loading.stored_definitions import StoredDefinitions
from packwell.store.loading.version_record import VersionRecord
from packwell.store.principals import Key, Principal
from packwell.store.records import DEFAULT_CACHE, EntryUse, Registration, RegistrationRemoved
from packwell.store.registry.registry import Registry
from packwell.store.upstream import Upstream

# Packing makes weights at most this much larger. A small file that computes vast constants is
# charged by its packed bytes instead.
_MOST_PACKED_GROWTH = 4
_LEAST_VERSION_BYTES = 1 << 14  # for its records, even if it has no file of its own
_UPLOAD_SLACK_BYTES = 1 << 24  # for a manifest, and for tensors that a file repeats
_REMEMBERED = 1 << 14  # registrations, of about 2 KB each


class Contents(NamedTuple):
    """The blobs that were pushed for one registration, and the entries that it reads."""

    sources: tuple[str, ...] = ()
    base: str = ""
    base_sources: tuple[str, ...] = ()
    """Those that an adapter has from its `base`."""
    cache: str = ""
    entries: tuple[str, ...] = ()
    entry_sizes: tuple[int, ...] = ()
    remote_sizes: tuple[int, ...] = ()
    """For a stub, those of its `sources` and then of its `base_sources`."""

    @classmethod
    def of_source(cls, source: ModelSource) -> "Contents":
        sources = tuple(map(intern, source.pushed_blobs))
        if not source.adapter:
            return cls(sources)
        inherited = {*source.parts, *source.side_files.values()}.difference(sources)
        return cls(sources, source.adapter.base, tuple(map(intern, inherited)))

    @classmethod
    def of(cls, registration: Registration, definition: Definition | None) -> "Contents":
        if isinstance(definition, OperatorDefinition):
            contents = cls(tuple(definition.blobs))
        else:
            contents = cls.of_source(definition.source) if definition else cls()
        return contents._replace(
            cache=registration.cache,
            entries=tuple(use.key for use in registration.uses),
            entry_sizes=tuple(use.bytes for use in registration.uses),
        )

    @classmethod
    def of_stub(cls, stub: Registration, record: VersionRecord) -> "Contents":
        contents = cls.of(
            replace(stub, entries=record.entries, tables=record.tables), record.definition
        )
        digests = contents.sources + contents.base_sources
        return contents._replace(remote_sizes=tuple(record.sizes[digest] for digest in digests))


class Holdings:
    """What a principal may know of. This base class is for one that is no key, and knows all."""

    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs

    def lacking(self, digests: Collection[str]) -> set[str]:
        """Return the parts that an upload must send, and may not merely name."""
        return self._blobs.lacking(digests)

    def entries(self, cache: str) -> Collection[str] | None:
        """Return the keys of the entries that it knows in a cache, or None for all of them."""
        return None

    def check_cache(self, name: str) -> None:
        """Raise for a cache that it does not see, just as for one that does not exist."""

    def check_room(self, new: Contents, blobs: PendingBlobs, removed: Container[int]) -> None:
        """Raise if it may not store `new` in place of the registrations with these serials."""

    def check_upload(self, nbytes: int) -> None:
        """Raise if no upload of this size could fit, so that it need not be received."""

    def as_pushed(self, registration: Registration) -> Registration:
        """Return a new registration with the hits and misses that its sender is told."""
        return registration


class KeyHoldings(Holdings):
    """What a key's `own` registrations and its `bases` hold. The former go by their serials."""

    def __init__(
        self, blobs: BlobStore, key: Key, own: Mapping[int, Contents], bases: Collection[Contents]
    ) -> None:
        super().__init__(blobs)
        self._key, self._own, self._bases = key, own, bases
        self._all = [*own.values(), *bases]

    def lacking(self, digests: Collection[str]) -> set[str]:
        known = self._known_sources.intersection(digests)
        return set(digests) - known | super().lacking(known)

    def entries(self, cache: str) -> set[str]:
        return set[str]().union(*(each.entries for each in self._all if each.cache == cache))

    def check_cache(self, name: str) -> None:
        is_used = any(each.cache == name for each in self._all)
        if not (name == DEFAULT_CACHE or is_used or self._key.owns(name)):
            raise no_such_cache(name)

    def check_room(self, new: Contents, blobs: PendingBlobs, removed: Container[int]) -> None:
        if (limit := self._key.rights.max_bytes) is None:
            return
        kept = (each for serial, each in self._own.items() if serial not in removed)
        after = self._charged_bytes([*kept, new], blobs)
        # A key that is past a limit which has been lowered may still shrink.
        if after > limit and after > (before := self._charged_bytes(self._own.values(), blobs)):
            raise StorageFull(
                f"the key holds {before} bytes, and would hold {after}, past its max_bytes of "
                f"{limit}: delete versions that are no longer needed"
            )

    def check_upload(self, nbytes: int) -> None:
        limit = self._key.rights.max_bytes
        excess = 0 if limit is None else nbytes - limit - _UPLOAD_SLACK_BYTES
        if excess > 0 and excess > self._free_bytes:
            raise StorageFull(f"the upload is past the key's max_bytes of {limit}")

    def as_pushed(self, registration: Registration) -> Registration:
        known = self.entries(registration.cache)

        def as_known(use: EntryUse) -> EntryUse:
            is_hit = use.key in known
            known.add(use.key)
            return use._replace(hit=is_hit)

        return replace(
            registration,
            entries=tuple(map(as_known, registration.entries)),
            tables=tuple(map(as_known, registration.tables)),
            pushed_by=self._key.name,
        )

    @cached_property
    def _known_sources(self) -> set[str]:
        return self._sources(self._all)

    @cached_property
    def _free_bytes(self) -> int:
        """The most that an upload could bring of what is held already."""
        return self._bytes_of(self._known_sources, self._blobs.size)

    @cached_property
    def _remote_sizes(self) -> dict[str, int]:
        pairs = (zip(c.sources + c.base_sources, c.remote_sizes, strict=False) for c in self._all)
        return dict(chain.from_iterable(pairs))

    def _bytes_of(self, digests: Iterable[str], size: Callable[[str], int]) -> int:
        return sum(self._remote_sizes.get(digest) or size(digest) for digest in digests)

    def _sources(self, registrations: Iterable[Contents]) -> set[str]:
        """Return their blobs. An adapter keeps those of its base, which count if that is own."""
        sources: set[str] = set()
        for each in registrations:
            sources.update(each.sources)
            if each.base and self._key.owns(each.base):
                sources.update(each.base_sources)
        return sources

    def _charged_bytes(self, own: Collection[Contents], blobs: PendingBlobs) -> int:
        """Return what these registrations count against `max_bytes`. The bases' bytes are free."""
        sources = self._sources(own) - self._sources(self._bases)
        packed: dict[tuple[str, str], int] = {}
        for each in own:
            if not each.base:  # An adapter's own entries are no larger than its file.
                sizes = zip(each.entries, each.entry_sizes, strict=True)
                packed.update(((each.cache, entry), nbytes) for entry, nbytes in sizes)
        free = {(each.cache, entry) for each in self._bases for entry in each.entries}
        packed_bytes = sum(packed[entry] for entry in packed.keys() - free)
        least = max(packed_bytes // _MOST_PACKED_GROWTH, len(own) * _LEAST_VERSION_BYTES)
        return max(self._bytes_of(sources, blobs.size), least)


class HoldingsReader:
    """Reads a principal's holdings. A registration's contents never change, so they are kept."""

    def __init__(
        self,
        registry: Registry,
        definitions: StoredDefinitions,
        blobs: BlobStore,
        upstream: Upstream,
    ) -> None:
        self._registry, self._definitions, self._blobs = registry, definitions, blobs
        self._upstream = upstream
        self._contents: LruCache[Contents] = LruCache(_REMEMBERED)

    def of(self, principal: Principal) -> Holdings:
        """Return what a principal holds now."""
        if not isinstance(principal, Key):
            return Holdings(self._blobs)
        while True:
            versions = list(self._registry.usage.matching(principal.patterns))
            with suppress(RegistrationRemoved):  # Whatever took its place must count.
                found = list(self._upstream.map(self._remembered, versions))
                break
        own, bases = {}, []
        for (serial, name, _), contents in zip(versions, found, strict=True):
            if principal.owns(name):
                own[serial] = contents
            else:
                bases.append(contents)
        return KeyHoldings(self._blobs, principal, own, bases)

    def _remembered(self, version: tuple[int, str, int]) -> Contents:
        return self._contents.get(self, version[0], partial(self._read, *version))

    def _read(self, serial: int, name: str, version: int) -> Contents:
        registration = self._registry.find(name, version)
        if not registration or registration.serial != serial:
            raise RegistrationRemoved
        if registration.is_stub:
            return Contents.of_stub(registration, self._upstream.record_of(registration))
        if self._definitions.is_lost(registration):
            return Contents.of(registration, None)
        definition = self._definitions.read(registration, PendingBlobs(self._blobs))
        return Contents.of(registration, definition)
