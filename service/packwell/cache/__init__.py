"""The weights cache: packed weights, stored once by content and mapped by all who need them."""

from packwell.cache.records import (
    REBUILD_REASONS,
    CacheStats,
    Damage,
    Entry,
    EntryInfo,
    EntrySource,
    User,
)
from packwell.cache.weights_cache import WeightsCache

__all__ = [
    "REBUILD_REASONS",
    "CacheStats",
    "Damage",
    "Entry",
    "EntryInfo",
    "EntrySource",
    "User",
    "WeightsCache",
]
