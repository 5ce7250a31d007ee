"""Fills a new store with all that a bucket holds, so that it needs the bucket no more."""

import math
from collections import defaultdict
from contextlib import closing
from dataclasses import replace

from packwell.errors import InvalidState
from packwell.operators import Source
from packwell.progress import Progress, reporting
from packwell.store.loading.definitions import to_json
from packwell.store.records import Registration
from packwell.store.registrar import Registrar
from packwell.store.registry import values
from packwell.store.registry.values import CACHE, KEY, NAME, CacheValue, NameValue, within
from packwell.store.registry.writes import NameUpdate, Stored
from packwell.store.remote import layout
from packwell.store.remote.bucket import Bucket
from packwell.store.remote.caches import read_fixed
from packwell.store.remote.log import Log
from packwell.store.remote.sources import BucketSources
from packwell.store.remote.usage import BucketUsage
from packwell.store.tenants.usage_log import UsageLog


def restore_into(
    registrar: Registrar, usage: UsageLog, url: str, progress: Progress | None = None
) -> int:
    """Copy the bucket as it is at one position, and return the number of versions.

    Nothing is imported or packed: each model is when it is first loaded.
    """
    with closing(Bucket(url)) as bucket:
        layout.read_id(bucket)
        sources = BucketSources(bucket)
        state = {subject: text for subject, text in Log(bucket).newer_than(0)[1].items() if text}
        caches = within(CACHE, state)
        for name in caches:
            registrar.caches.put(name)
        count, entries = 0, defaultdict[str, dict[str, int]](dict)
        for name, text in reporting([*within(NAME, state).items()], progress, lambda each: each[0]):
            record, versions = NameValue.from_json(name, text)
            added = [_fetched(registrar, sources, stub) for stub in versions.values()]
            count += len(registrar.registry.change_name(NameUpdate(name, record, (), (), added)))
            for each, *_ in added:
                entries[each.cache].update((use.key, use.bytes) for use in each.uses)
        for name, text in caches.items():
            value = CacheValue.from_json(text)
            fixed = read_fixed(sources.load(value.fixed)) if value.fixed else {}
            with registrar.caches.using(name) as cache:
                cache.adopt(value.state, value.max_bytes, fixed | entries[name])
        if values.HAS_HAD_KEYS in state:
            keys = [values.key_row(name, text) for name, text in within(KEY, state).items()]
            registrar.registry.change_keys(keys, ())
        BucketUsage(bucket).copy_to(usage, {}, 0, math.inf)
    return count


def _fetched(registrar: Registrar, sources: BucketSources, stub: Registration) -> Stored:
    """Store a version's sources, and return it as a store with no bucket has it."""
    assert stub.remote
    try:
        record = sources.record(stub.remote.record)
        lacking = registrar.blobs.absent(record.sizes)
        registrar.blobs.add(map(Source.of, sources.fetch(lacking).values()))
    except InvalidState as error:
        raise InvalidState(f"{stub.label!r} cannot be restored: {error}") from error
    own = replace(stub, remote=None, is_stub=False, entries=record.entries, tables=record.tables)
    return Stored(own, to_json(record.definition), record.sizes)
