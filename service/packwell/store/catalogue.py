"""Every registration with its family, for searching and sorting thousands of them.

It is read at first use. After a change, only the entries of new registrations are read.
"""

import re
from collections import defaultdict
from sys import intern
from typing import NamedTuple

from packwell.locks import fork_safe_lock
from packwell.store.families import Family, Share, Usage, families_of
from packwell.store.registry import Registry

_NO_SHARE = Share((), 0, 0)
_NUMBER = re.compile(r"\d+")


class Listed(NamedTuple):
    serial: int
    name: str
    version: int
    kind: str
    cache: str
    state: str
    """As the registry has it. A process may know of further failures."""
    share: Share
    family: Family | None
    """None without weights."""

    @property
    def label(self) -> str:
        return self.name if self.kind == "operator" else f"{self.name}:{self.version}"


class Catalogue:
    def __init__(self, registry: Registry) -> None:
        self._registry, self._lock = registry, fork_safe_lock()
        self._generation = -1
        self._keys: dict[int, tuple[str, ...]] = {}
        self._listed: dict[int, Listed] = {}

    def current(self) -> dict[int, Listed]:
        """By serial, in the order of their names, with "net-2" before "net-10"."""
        with self._lock:
            if self._generation != self._registry.published[0]:
                self._read()
            return self._listed

    def _read(self) -> None:
        generation, heads, sizes = self._registry.outline()
        usage = defaultdict[str, dict[str, Usage]](dict)
        for cache, key, nbytes, uses in sizes:
            usage[cache][key] = Usage(nbytes, uses)
        keys = {serial: self._keys.get(serial, ()) for serial, *_ in heads}
        for serial, found in self._registry.keys_of(sorted(keys.keys() - self._keys.keys())):
            keys[serial] = tuple(map(intern, dict.fromkeys(found)))

        by_cache = defaultdict[str, dict[int, tuple[str, ...]]](dict)
        for serial, _, _, _, cache, _ in heads:
            if keys[serial]:
                by_cache[cache][serial] = keys[serial]
        places = {
            serial: (share, family)
            for cache, held in by_cache.items()
            for family in families_of(held, usage[cache])
            for serial, share in family.members.items()
        }
        heads.sort(key=lambda head: (_NUMBER.sub(_padded, head[1].lower()), *head[1:3]))
        self._listed = {
            head[0]: Listed._make(head + places.get(head[0], (_NO_SHARE, None))) for head in heads
        }
        self._generation, self._keys = generation, keys


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)
