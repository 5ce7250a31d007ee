"""The weights cache, the service's lowest layer, which stores packed weights once by content.

It takes a key and a packing callback, and knows no operator.
"""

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
